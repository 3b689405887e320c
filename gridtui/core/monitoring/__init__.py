"""Predicts when a job ends, and finds its stragglers. Nothing here changes the state."""
