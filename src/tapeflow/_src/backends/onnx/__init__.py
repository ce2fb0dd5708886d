"""The ONNX back end, which writes a graph to a file for other runtimes."""
