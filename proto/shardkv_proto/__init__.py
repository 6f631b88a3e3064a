"""The contract that clients, nodes and routers share: formats, messages, limits and errors."""

__version__ = "0.1.0"
