"""Graph mode and name scopes."""

from tapeflow._src.graph_mode.graph import Graph
from tapeflow._src.graph_mode.operation import Operation
from tapeflow._src.graph_mode.ops import control_dependencies, group, no_op
from tapeflow._src.ir.names import name_scope

__all__ = ["Graph", "Operation", "control_dependencies", "group", "name_scope", "no_op"]
