"""A job's timings: its recorded attempts, their statistics and their layout."""
