"""Finding which entries of a Jacobian can be nonzero, and colouring them."""
