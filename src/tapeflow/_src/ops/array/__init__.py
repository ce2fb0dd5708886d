"""Making, reshaping, indexing and sorting tensors."""
