"""What nodes say of themselves when a router asks, and what routers make of it."""
