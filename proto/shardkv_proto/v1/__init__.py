"""The gRPC services, generated from the `.proto` files here by `make proto`."""
