"""Running one script on many processes, started by `mpiexec -n 4 python train.py`."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
