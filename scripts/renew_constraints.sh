#!/usr/bin/env bash
# Rewrites constraints.txt with the newest versions that pyproject.toml allows. With an argument, it lists that
# virtual environment's versions instead.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv-newest}
if [ $# = 0 ]; then
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --editable '.[dev]'
fi
{
    echo "# The versions that the tests have passed with. scripts/renew_constraints.sh writes this file."
    # torch pins its own CUDA libraries, which differ between its builds. So does the label after a +.
    "$venv/bin/pip" freeze --exclude-editable | grep -Eiv '^(nvidia-|cuda-|triton=)' | sed 's/+.*//'
} >constraints.txt
