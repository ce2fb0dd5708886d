"""The primitives, by family. Each class holds every rule of its primitive."""
