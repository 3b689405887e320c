"""Spawning, tracking and signalling the operating system processes of attempts."""
