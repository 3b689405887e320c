"""Widgets that render only their visible rows, and repaint only the rows that changed."""
