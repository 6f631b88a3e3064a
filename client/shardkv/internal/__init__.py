"""The library's workings, some of which nodes and routers share. Not for applications."""
