"""The job model and the scheduler. This package performs no I/O, and has no clock or threads."""
