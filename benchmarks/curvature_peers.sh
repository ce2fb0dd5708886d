#!/usr/bin/env bash
# Installs the peers that curvature.py, kronecker.py and sparse.py time. Each has its own
# environment, which borrows PyTorch or JAX from the one that peers.sh made.
set -euo pipefail
peers=${PEERS:-$HOME/.cache/tapeflow-peers}
[[ -e $peers/torch/ready && -e $peers/jax/ready ]] || "$(dirname "$0")/peers.sh"

packages() { "$peers/$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

install() {
  local name=$1 base=$2
  shift 2
  [[ -e $peers/$name/ready ]] && return
  python3 -m venv "$peers/$name"
  packages "$base" >"$(packages "$name")/base.pth"
  "$peers/$name/bin/pip" install --quiet "$@"
  touch "$peers/$name/ready"
}

install opacus torch torch==2.13.0 opacus safetensors
install folx jax folx
install asdex jax asdex
install optimistix jax optimistix
install curvlinops torch torch==2.13.0 curvlinops-for-pytorch
install kronfluence torch torch==2.13.0 kronfluence
echo "peers are in $peers"
