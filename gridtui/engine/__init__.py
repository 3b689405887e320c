"""The background process that owns the store, runs the core's scheduler and reaches the nodes."""
