#!/usr/bin/env bash
# Runs a script on several seeds, then prints the report:
#   benchmark/run.sh cleanmeta/mtsac_mt.py --seeds 1 2 3 --out runs/mt10 -- --benchmark mt10
# Uses $PYTHON, else the active environment, else the checkout's .venv, else python3. See --help.
set -euo pipefail
here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ -z ${VIRTUAL_ENV:-} && ${CONDA_DEFAULT_ENV:-base} == base && -x $here/../.venv/bin/python ]]; then
    PYTHON=$(dirname "$here")/.venv/bin/python
  fi
fi
exec "$PYTHON" "$here/launch.py" "$@"
