"""The executor for batch queues."""
