#!/usr/bin/env bash
# Every check and figure that needs a GPU, as one report. It makes the environment first if that is missing.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/env.sh"
exec python "$ROOT/scripts/bench/gpu_report.py" "$@"
