"""Graph mode and name scopes."""

from tapeflow.core.names import name_scope
from tapeflow.graph_mode.graph import Graph
from tapeflow.graph_mode.operation import Operation
from tapeflow.graph_mode.ops import control_dependencies, group, no_op

__all__ = ["Graph", "Operation", "control_dependencies", "group", "name_scope", "no_op"]
