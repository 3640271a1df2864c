#!/usr/bin/env bash
# Every check and figure that needs a GPU, as one report. It makes the environment first if that is missing.
# With --bare, it installs nothing and runs in the Python that is there, or in $PYTHON. See docs/gpu.md.
set -euo pipefail
if [[ " $* " == *" --bare "* ]]; then
    ROOT=$(cd "$(dirname "$0")/.." && pwd)
    export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONDONTWRITEBYTECODE=1
    exec "${PYTHON:-python3}" "$ROOT/scripts/bench/gpu_report.py" "$@"
fi
EXTRAS=dev
source "$(dirname "$0")/env.sh"
exec python "$ROOT/scripts/bench/gpu_report.py" "$@"
