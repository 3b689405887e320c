"""Byte streams to a command on a node: a local child process, or an SSH session."""
