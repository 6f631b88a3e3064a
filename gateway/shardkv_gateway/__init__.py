"""The services that routers and nodes offer on their client addresses."""
