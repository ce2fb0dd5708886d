"""From a graph to steps over buffers: lowering, fusion, tiling and memory."""
