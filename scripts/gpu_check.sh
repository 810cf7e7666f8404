#!/usr/bin/env bash
# The checks that need CUDA: scripts/gpu_check.sh [SECTION...]. Each is sized for under 10 minutes on an H100.
#
# It needs no network, except that the benchmarks install an older webdataset for open_clip's trainer;
# offline, set PIP_NO_INDEX=1 and PIP_FIND_LINKS. It uses drawn pictures, unless DSCLIP_DATA names a
# folder with flickr8k/ and captions/. Tables go to RESULTS, and JOBS runs may share the card.
set -euo pipefail
cd "$(dirname "$0")/.."
results=${RESULTS:-runs/gpu-check} jobs=${JOBS:-1}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

verify() {
    for config in 24gb-bf16 24gb-fp16 24gb-large; do
        python -m dsclip verify --ds_config "$config" --model.name ViT-B-32 --queue.size 64
    done
}
steps() { python scripts/large_batch.py; }
tests() { DSCLIP_TEST_DEVICE=cuda python -m pytest --quiet --numprocesses "$jobs" -m cuda; }
planner() { python scripts/check_planner.py --jobs "$jobs"; }
memory() { python scripts/memory_table.py --jobs "$jobs" --out "$results"; }
benchmark() { python scripts/benchmark.py; }
headline() { python scripts/benchmark.py --headline; }
savings() { python scripts/savings.py --compile; }

sections="verify steps tests planner memory benchmark headline savings"
for section in "$@"; do
    [[ " $sections " == *" $section "* ]] || { echo "There is no section $section. Choose from: $sections" >&2; exit 2; }
done
python -c 'import torch, sys; sys.exit(0 if torch.cuda.is_available() else "torch sees no CUDA card.")'
mkdir -p "$results"
for section in ${*:-$sections}; do
    echo "== $section"
    "$section" | tee "$results/$section.txt"
done
