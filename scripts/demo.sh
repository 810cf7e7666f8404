#!/usr/bin/env bash
# Trains a small CLIP on built-in drawn pictures, and shows recall before and after. It needs no GPU.
set -euo pipefail
. "$(dirname "$0")/setup.sh" ""
deepspeed --num_gpus 1 dsclip/train.py --config recipes/demo.yaml "$@"
