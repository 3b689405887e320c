"""The flow format: its notation, dependency graph, JSON order definitions and tree drawing."""
