"""Connects the native core to the Python above it."""

import tapeflow._src.backends.cpu
import tapeflow._src.backends.xla
import tapeflow._src.dispatch.refine
import tapeflow._src.ops.array.indexed_slices
import tapeflow._src.ops.array.shapes
import tapeflow._src.ops.devices
import tapeflow._src.runtime.launcher
import tapeflow._src.runtime.tensor
import tapeflow._src.runtime.threads
import tapeflow._src.wiring.hooks
import tapeflow._src.wiring.operators  # noqa: F401
