"""Reading the checkpoints that TensorFlow writes."""
