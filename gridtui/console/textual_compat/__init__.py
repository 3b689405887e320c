"""Adapts Textual to slow connections. No other package uses Textual's private API."""
