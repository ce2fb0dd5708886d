#!/usr/bin/env bash
# check_package.sh PYTHON PACKAGE: installs a wheel, an sdist or a URL in a new environment, with
# only its required dependencies, and uses it from outside the checkout.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$1" -m venv "$folder/venv"
"$folder/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$2"
cp "$(dirname "$0")/installed.py" "$folder"
cd "$folder"
TAPEFLOW_CACHE_DIR="$folder/kernels" venv/bin/python -I installed.py
