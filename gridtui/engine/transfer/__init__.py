"""The engine's side of `send` and `fetch`: staging inputs, sending them and receiving results."""
