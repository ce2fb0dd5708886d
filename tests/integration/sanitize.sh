#!/usr/bin/env bash
# sanitize.sh PYTHON [address|thread]: runs the tests of the native core in builds with sanitizers.
# Needs GCC on Linux.
set -euo pipefail
python=$1
export TAPEFLOW_CACHE_DIR=
export OPENBLAS_NUM_THREADS=1  # ThreadSanitizer cannot see how NumPy's threads synchronize.

# run NAME FLAGS LIBRARY TESTS...
run() {
  local folder=build/sanitize-$1 flags=$2 library=$3
  shift 3
  [ -d "$folder/venv" ] || "$python" -m venv "$folder/venv"
  "$folder/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile . pytest \
    -C "build-dir=$folder/build" -C "cmake.define.TAPEFLOW_SANITIZE=$flags" -C install.strip=false
  # Python itself is not instrumented, so the run-time libraries have to be loaded ahead of it.
  # Python's own allocator would hide the ends and lifetimes of our objects.
  LD_PRELOAD="$(g++ -print-file-name="$library") $(g++ -print-file-name=libstdc++.so)" \
    PYTHONMALLOC=malloc "$folder/venv/bin/python" -m pytest --quiet --capture=sys "$@"
}

if [ "${2:-address}" = address ]; then
  # Python frees little at exit, so leaks are left to tests/integration/stress.py.
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
    run address address,undefined libasan.so \
    tests/runtime/test_{concurrency,dlpack,asynchronous}.py tests/state/test_variables.py \
    tests/transforms/test_{tape,function}.py tests/fuzz/test_random_programs.py \
    tests/control_flow/test_{control_flow,tensor_array,lists}.py \
    tests/transforms/test_appending.py tests/templates/test_new_shapes.py \
    tests/backends/test_{kernels,products,small_products,transposes}.py \
    tests/backends/test_{factorizations,fourier,sorting}.py \
    tests/compiler/test_blocking.py tests/fuzz/test_sparsity.py
fi
if [ "${2:-thread}" = thread ]; then
  TSAN_OPTIONS=halt_on_error=1:die_after_fork=0 \
    run thread thread libtsan.so tests/runtime/test_{concurrency,asynchronous}.py \
    tests/backends/test_{fourier,products,sorting}.py tests/compiler/test_blocking.py \
    -k "not process_ends"
fi
