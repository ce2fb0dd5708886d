"""What changes between calls: variables, modules and random generators."""
