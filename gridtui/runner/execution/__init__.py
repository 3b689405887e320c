"""Executing attempts: their queue, files, commands, hooks, file staging and crash recovery."""
