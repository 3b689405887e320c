"""The executor for local and SSH nodes."""
