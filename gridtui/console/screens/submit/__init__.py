"""The submit screen: a form that creates a job."""
