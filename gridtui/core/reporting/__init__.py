"""Read-only views, summaries and explanations of the scheduler's state."""
