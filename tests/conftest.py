"""Settings for the whole suite, made before tapeflow is imported."""

import os

os.environ.setdefault("TAPEFLOW_VERIFY", "1")
