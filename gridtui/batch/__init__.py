"""Batch scheduler support: a dialect for each scheduler, its client, and the batch script."""
