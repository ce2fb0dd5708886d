"""The checks that tests and debugging turn on, through the environment."""

import os

VERIFY = bool(os.environ.get("TAPEFLOW_VERIFY"))  # Graphs are checked after each pass.
# Guard pages surround allocations, so under them no two buffers may share one.
USES_ARENA = not os.environ.get("TAPEFLOW_GUARD")
