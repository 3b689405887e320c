"""The supervisor: the runner's main process, which serves the engine and manages the workers.

It never accesses a path that a user chose, because any such access can block indefinitely.
"""
