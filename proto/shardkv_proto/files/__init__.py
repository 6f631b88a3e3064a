"""Local files, as nodes, routers and the client all handle them."""
