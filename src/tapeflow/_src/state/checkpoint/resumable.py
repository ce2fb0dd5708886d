"""What lets a checkpoint hold state that is not a variable's, such as an iterator's."""

from tapeflow._src.state.variables import Variable


class Resumable:
    """An object whose state a checkpoint saves and restores as if it were one variable."""

    def _as_variable(self) -> Variable:
        """Always the same variable, whose `read_value` and `assign` get and set that state."""
        raise NotImplementedError
