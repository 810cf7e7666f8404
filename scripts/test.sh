#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest. DSCLIP_DATA names real photographs, without which some tests skip.
set -euo pipefail
. "$(dirname "$0")/setup.sh" dev
pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
