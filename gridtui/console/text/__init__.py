"""Text handling without widgets: edit buffers, file I/O, drafts, search and formatting."""
