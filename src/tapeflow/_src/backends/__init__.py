"""Back ends, which turn graphs into something that runs."""
