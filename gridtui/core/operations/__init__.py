"""The operations that an operator applies to jobs: cancel, hold, rerun and the rest."""
