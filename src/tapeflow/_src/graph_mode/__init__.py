"""Version 1 graphs and sessions, and compile scopes: a front end over traces."""
