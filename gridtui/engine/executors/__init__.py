"""The executors, which run the attempts that the scheduler dispatches."""
