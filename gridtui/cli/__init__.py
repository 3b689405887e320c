"""The command-line interface, with a module for each group of commands."""
