"""Exporting a function, and running the file on ONNX Runtime."""

import onnx
import onnxruntime

import tapeflow as tf


def load(path):
    """Checks a file, and returns a function from its inputs to the list of its outputs."""
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def exported(function, path, *specs):
    tf.export.to_onnx(function, path, specs)
    return load(path)


def operators(path):
    """The operator of each node in the outermost graph."""
    return [node.op_type for node in onnx.load(path).graph.node]
