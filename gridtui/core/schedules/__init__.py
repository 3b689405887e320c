"""Recurring jobs: when each one is due, and what happens to runs that are late."""
