"""Running a graph on a whole batch of examples at once."""
