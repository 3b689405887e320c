"""The scheduler's state, and the data structures that select the next subjob to start."""
