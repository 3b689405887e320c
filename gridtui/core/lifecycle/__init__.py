"""Every state transition of jobs, steps, attempts and nodes. Only `core` imports this package."""
