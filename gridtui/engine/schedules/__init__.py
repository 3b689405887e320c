"""Submits the jobs of schedules when they are due."""
