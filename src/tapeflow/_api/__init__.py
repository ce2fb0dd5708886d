"""The top-level public names, by area. Each module only hands names on."""
