"""Types, tensors, the graph IR and the machinery that records ops. Knows of no particular op."""
