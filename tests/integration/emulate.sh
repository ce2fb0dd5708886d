#!/usr/bin/env bash
# emulate.sh PYTHON arm|no-avx [PYTEST ARGUMENTS]: runs tests on another processor, in QEMU. By
# default they are those of kernels, threads and the values of ops.
#
# Needs x86-64 Linux with qemu-user-static. For Arm it also needs Debian with g++-aarch64-linux-gnu,
# and uv, cmake and ninja beside PYTHON. What it downloads stays in build/arm.
set -euo pipefail
bin=$(cd "$(dirname "$1")" && pwd)
python=$bin/$(basename "$1") processor=$2
shift 2
PATH=$bin:$PATH
unset PYTHONDONTWRITEBYTECODE  # An emulated Python is slow to compile each module again.
unset OPENBLAS_CORETYPE  # It would choose kernels that the emulated processor lacks.

require() {
  command -v "$1" > /dev/null || { echo "$1 is missing: install the package $2" >&2; exit 1; }
}

# emulated_python PATH PYTHON EMULATOR...: writes a script that Python takes for its own executable.
# So it finds the virtual environment around PATH, and the tests' child processes are emulated too.
emulated_python() {
  local path=$1 real=$2
  shift 2
  printf '#!/usr/bin/env bash\nexec %s "$@"\n' "$(printf '%q ' "$@" -0 "$path" "$real")" > "$path"
  chmod +x "$path"
}

# unpack_arm64 ROOT PACKAGES...: unpacks Debian's packages, and those they need, into a new folder.
# APT gets lists of its own, so the system does not change.
unpack_arm64() {
  local root=$1 state=$1.apt
  shift
  mkdir -p "$state/lists/partial" "$state/archives/partial"
  touch "$state/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "$@"
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$state/root"; done
  [ -e "$state/root/lib" ] || ln -s usr/lib "$state/root/lib"
  mv "$state/root" "$root"
  rm -r "$state"
}

prepare_arm() {
  require qemu-aarch64-static qemu-user-static
  require aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
  local folder=$PWD/build/arm
  local root=$folder/root venv=$folder/venv
  [ -d "$root" ] || unpack_arm64 "$root" python3 libpython3-dev libstdc++6

  mkdir -p "$venv/bin"
  echo "home = $root/usr/bin" > "$venv/pyvenv.cfg"
  echo "include-system-site-packages = false" >> "$venv/pyvenv.cfg"
  emulated=$venv/bin/python
  emulated_python "$emulated" "$root/usr/bin/python3" qemu-aarch64-static -cpu neoverse-n1 -L "$root"

  local version
  version=$(readlink "$root/usr/bin/python3" | sed s/python//)
  local packages=$venv/lib/python$version/site-packages
  uv pip install --quiet --python "$python" --target "$packages" --python-version "$version" \
    --python-platform aarch64-manylinux_2_34 --only-binary :all: \
    --requirements pyproject.toml --extra image pytest pytest-xdist

  # Debian keeps each processor's pyconfig.h outside Python's own folder of headers.
  cmake -S . -B "$folder/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DTAPEFLOW_WERROR=ON -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_CXX_FLAGS="-idirafter '$root/usr/include'" -DPython_EXECUTABLE="$emulated"
  cmake --build "$folder/build"
  rm -rf "$packages/tapeflow"
  cp -a src/tapeflow "$packages"
  cmake --install "$folder/build" --prefix "$packages"
}

# Nehalem has no AVX, FMA or F16C, and is the oldest processor that NumPy's wheels run on.
prepare_no_avx() {
  require qemu-x86_64-static qemu-user-static
  emulated=$bin/python-no-avx
  emulated_python "$emulated" "$(realpath "$python")" qemu-x86_64-static -cpu Nehalem
}

case $processor in
  arm) prepare_arm ;;
  no-avx) prepare_no_avx ;;
  *) echo "the processor must be arm or no-avx, not $processor" >&2; exit 2 ;;
esac

if [ $# = 0 ]; then
  set -- tests/backends/test_{kernels,complex_kernels,special_math}.py \
    tests/backends/test_{products,small_products,transposes,factorizations,fourier,sorting}.py \
    tests/runtime/test_{threads,concurrency,asynchronous}.py \
    tests/ops/test_op_table.py::test_value_in_single_precision
fi
exec "$emulated" -m pytest --quiet "$@"
