"""The console's copy of the engine's state, and its background calls to the engine."""
