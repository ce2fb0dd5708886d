"""The implementation, a package for each stage. Nothing here is public."""
