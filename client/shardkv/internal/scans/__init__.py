"""Scans: from options to an interval of positions, and from that to rows."""
