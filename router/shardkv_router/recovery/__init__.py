"""The ways back from lost metadata, and from the loss of every in-sync copy."""
