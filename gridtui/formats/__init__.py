"""Parsers and formatters. They turn bytes into values and diagnostics, and perform no I/O."""
