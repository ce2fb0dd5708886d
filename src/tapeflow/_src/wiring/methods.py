"""The Python methods of the native types.

Native code makes the instances of these types, so methods cannot come from a Python subclass.
They are declared in classes beside the code that they use, and only this module copies them over.
_native.pyi repeats their signatures for type checkers.
"""

from tapeflow._src._native import Dispatcher, Tensor, TensorType, VariableBase
from tapeflow._src.dispatch.dispatcher import DispatcherMethods
from tapeflow._src.dispatch.refine import Refining
from tapeflow._src.dispatch.state import VariableMethods
from tapeflow._src.ops.devices import OnDevice
from tapeflow._src.ops.operators import Operators
from tapeflow._src.runtime.dlpack import Sharing
from tapeflow._src.runtime.tensor import TensorMethods, TensorTypeMethods
from tapeflow._src.state.subscripts import AssignablePart

# The first class of each type gives it its docstring.
_DECLARATIONS: dict[type, list[type]] = {
    Tensor: [TensorMethods, Operators, Refining, OnDevice, Sharing, AssignablePart],
    TensorType: [TensorTypeMethods],
    VariableBase: [VariableMethods],
    Dispatcher: [DispatcherMethods],
}
# What Python puts in the namespace of a class by itself.
_BOOKKEEPING = {
    *("__module__", "__doc__", "__slots__", "__dict__", "__weakref__", "__annotations__"),
    *("__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"),
}


def complete_native_types() -> None:
    """Gives each native type the members of the classes that are declared for it."""
    for native, declarations in _DECLARATIONS.items():
        native.__doc__ = declarations[0].__doc__
        for declaration in declarations:
            for name, member in vars(declaration).items():
                if name not in _BOOKKEEPING:
                    setattr(native, name, member)
