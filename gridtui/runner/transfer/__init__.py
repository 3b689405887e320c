"""The runner's side of file transfers over the connection to the engine."""
