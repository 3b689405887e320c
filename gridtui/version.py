"""The version of gridtui."""

__version__ = "0.2.0"
