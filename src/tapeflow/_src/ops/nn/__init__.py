"""The building blocks of neural networks."""
