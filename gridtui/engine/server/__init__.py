"""The engine's Unix socket, and a handler for each client request."""
