"""Job specs: a class for each kind of job, which validates the user's input and builds a plan."""
