#!/usr/bin/env bash
# jaxlibs.sh PYTHON [PYTEST OPTION...]: runs the XLA tests on each version of jaxlib that is
# supported. PYTHON is that of an environment with tapeflow and pytest, whose jaxlib gets replaced.
set -euo pipefail
python=$1
shift
failed=()
for version in ${JAXLIBS:-0.10 0.11 0.12}; do
  "$python" -m pip install --quiet --disable-pip-version-check "jaxlib==$version.*"
  "$python" -c "import jaxlib.version as v; print('jaxlib', v.__version__)"
  "$python" -m pytest --quiet "$@" tests/backends/test_xla*.py tests/runtime/test_device*.py \
    tests/fuzz/test_{clipping,rewrites}.py::test_trial_on_xla || failed+=("$version")
done
if ((${#failed[@]})); then
  echo "failed on jaxlib ${failed[*]}" >&2
  exit 1
fi
