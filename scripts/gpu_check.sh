#!/usr/bin/env bash
# Checks dsclip on this machine's GPU, and writes runs/gpu-check/report.md. --help lists the sections.
#
# It needs no network, except that open_clip's trainer gets an older webdataset from pip; offline, set
# PIP_NO_INDEX=1 and PIP_FIND_LINKS. It uses synthetic images, unless DSCLIP_DATA names a folder with
# flickr8k/ and captions/. sentence-transformers is timed if it is installed, as by the extra `benchmarks`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
needed="deepspeed open_clip"
case " $* " in *" tests "* | *" memory "* | *" all "*) needed+=" pytest xdist hypothesis matplotlib" extras=dev ;; esac
has_all='import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))'
if ! python3 -c "$has_all" $needed; then
    . "$root/scripts/setup.sh" "${extras:-benchmarks}"
    cd "$OLDPWD"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec python3 -P -m scripts.benchmarks.gpu_check "$@"
