"""The terminal user interface, built on Textual."""
