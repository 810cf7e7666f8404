#!/usr/bin/env bash
# Trains a small CLIP on built-in synthetic images, and shows recall before and after. It needs no GPU.
set -euo pipefail
. "$(dirname "$0")/setup.sh" ""
dsclip train --config recipes/demo.yaml "$@"
