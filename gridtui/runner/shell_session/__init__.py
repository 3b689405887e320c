"""The node's side of `gridtui shell`. It runs on its own connection, apart from the runner."""
