"""Runs the op table on tapeflow and on TensorFlow, and reports how they differ.

A difference fails the run, unless a row of a table in docs/differences.md names the op and the
aspect. It is no difference if tapeflow does what TensorFlow refuses, or knows more of a shape.
"""

import argparse
import collections
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
PAGE = HERE.parents[2] / "docs" / "differences.md"
TOLERANCES = {"float64": 1e-7, "complex128": 1e-7, "float16": 2e-2, "bfloat16": 2e-2}


def arrays_differ(ours, theirs, dtype):
    if ours.shape != theirs.shape:
        return f"shape {ours.shape}, not {theirs.shape}"
    limit = TOLERANCES.get(dtype, 1e-4)
    inexact = ours.dtype.kind in "fc"
    if np.allclose(ours, theirs, limit, limit, True) if inexact else np.array_equal(ours, theirs):
        return None
    return f"{ours.ravel()[:6]}, not {theirs.ravel()[:6]}"


def value_differs(ours, theirs):
    if ours[0] != theirs[0]:
        return f"dtype {ours[0]}, not {theirs[0]}"
    return arrays_differ(ours[1], theirs[1], ours[0])


def gradient_differs(ours, theirs):
    if theirs is None:
        return None
    return arrays_differ(np.zeros_like(theirs) if ours is None else ours, theirs, "float64")


def shape_differs(ours, theirs):
    if theirs is None:
        return None
    same_rank = ours is not None and len(ours) == len(theirs)
    agree = same_rank and all(b in (a, None) for a, b in zip(ours, theirs, strict=True))
    return None if agree else f"{ours}, not {theirs}"


EACH_RESULT = {"value": value_differs, "gradient": gradient_differs, "shape": shape_differs}


def difference(aspect, ours, theirs):
    raised, they_raised = (x["raises"] if isinstance(x, dict) else [] for x in (ours, theirs))
    if aspect == "error":
        if they_raised and they_raised[0] in raised:
            return None
        return f"raises {raised[:1]}, not {they_raised[:1]}"
    if they_raised:
        return None
    if raised:
        return f"raises {raised[0]}: {ours['says']}"
    if aspect == "signature":
        same = theirs in (ours, ["*", "**"])  # The second tells nothing.
        return None if same else f"({', '.join(ours)}), not ({', '.join(theirs)})"
    if len(ours) != len(theirs):
        return f"{len(ours)} results, not {len(theirs)}"
    return next(filter(None, map(EACH_RESULT[aspect], ours, theirs)), None)


def documented(name, aspect):
    rows = [line.split("|") for line in PAGE.read_text().splitlines() if line.startswith("|")]
    return any(f"`tf.{name}`" in row[1] and aspect in row[2] for row in rows)


def observe(python, module, pattern):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "records")
        # The version 1 layers need the old Keras.
        env = os.environ | {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
        env["TF_ENABLE_ONEDNN_OPTS"] = "0"  # On some processors it changes the types of errors.
        subprocess.run([python, HERE / "observe.py", module, path, pattern], check=True, env=env)
        return pickle.loads(path.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has TensorFlow, SciPy and Pillow")
    parser.add_argument("--only", default="", help="a pattern for the names of the ops")
    parser.add_argument("--verbose", action="store_true", help="also list what does not fail")
    options = parser.parse_args()
    ours = observe(sys.executable, "tapeflow", options.only)
    theirs = observe(options.python, "tensorflow", options.only)
    counts = collections.Counter()
    for (name, aspect, case), reference in theirs.items():
        if found := difference(aspect, ours[name, aspect, case], reference):
            verdict = "documented" if documented(name, aspect) else "DIFFERENT"
        elif aspect != "error" and isinstance(reference, dict):
            verdict, found = "refused by TensorFlow", " ".join(reference["says"].split())
        else:
            verdict = "the same"
        counts[verdict] += 1
        if verdict == "DIFFERENT" or (found and options.verbose):
            print(f"{verdict}: {aspect} of tf.{name}, {case}: {found}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return 1 if counts["DIFFERENT"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
