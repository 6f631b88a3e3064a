"""The contract that clients, nodes and routers share: formats, messages, limits and errors."""

__version__ = "0.2.0"
