"""Files, and the formats of images."""
