"""What a client says of itself in an admin command."""

import getpass
import os
import socket


def idempotency_token() -> str:
    """Tells the controller that a command is a retry, and not another."""
    return os.urandom(8).hex()


def operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # As in a container that runs under a bare uid.
        user = str(os.getuid())
    return f"{user[:48]}@{socket.gethostname()[:64]}"
