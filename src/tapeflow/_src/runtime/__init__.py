"""What runs: tensors, devices, threads, and the choice of a back end."""
