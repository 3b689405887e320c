"""The console's full-size screens."""
