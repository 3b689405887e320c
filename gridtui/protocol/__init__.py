"""The requests and responses between clients and the engine."""
