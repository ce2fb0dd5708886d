#!/usr/bin/env bash
# versions.sh UV oldest|newest PYTHON [PYTEST ARGUMENTS]: runs tests at one end of the supported range:
# with the lowest versions that pyproject.toml allows, or with the highest. By default it runs all.
#
# PYTHON is a path, or a version that uv finds or downloads. The environment is made anew each time.
# EXTRAS narrows the extras, for a Python that some have no wheels for.
set -euo pipefail
uv=$1 end=$2 python=$3
shift 3
case $end in
  oldest) resolution=lowest-direct ;;
  newest) resolution=highest ;;
  *) echo "the end must be oldest or newest, not $end" >&2; exit 2 ;;
esac
unset PYTHONDONTWRITEBYTECODE  # Or each child process would compile every module again.

export VIRTUAL_ENV=$PWD/build/$end-venv
"$uv" venv --quiet --clear --python "$python" "$VIRTUAL_ENV"
PATH=$VIRTUAL_ENV/bin:$PATH

# What users get, and the tools that build it.
python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' |
  "$uv" pip install --upgrade --resolution "$resolution" --requirements - \
    --requirements pyproject.toml --extra "${EXTRAS:-examples,hub,image,keras,mpi,privacy,onnx,xla}"

# The tools of the tests have no bounds, and must not move any of those packages.
"$uv" pip freeze --quiet > "$VIRTUAL_ENV/versions.txt"
"$uv" pip install --quiet --constraints "$VIRTUAL_ENV/versions.txt" \
  --requirements pyproject.toml --extra test cmake ninja
"$uv" pip install --quiet --no-deps --no-build-isolation --reinstall . \
  -C "build-dir=build/$end" -C cmake.define.TAPEFLOW_WERROR=ON

[ $# != 0 ] || set -- --numprocesses=auto
python --version
exec python -m pytest --quiet "$@"
