"""Names from earlier versions of TensorFlow."""

from tapeflow.compat import v1

__all__ = ["v1"]
