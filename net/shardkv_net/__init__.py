"""The one transport: frames, dialing, TLS, calls and streams, and the map feed."""
