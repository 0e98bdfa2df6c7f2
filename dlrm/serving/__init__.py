"""`dlrm serve`: a run's model behind HTTP."""
