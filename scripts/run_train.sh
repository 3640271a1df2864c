#!/usr/bin/env bash
# Runs `torchtitan-packing train`, and makes the environment first if it is missing:
#   NGPU=2 CONFIG_FILE=configs/debug_model.toml scripts/run_train.sh --training.steps 10
#
#   NGPU         ranks to start; by default one a GPU, or 1 with no GPU
#   LOG_RANK     the ranks that print, such as 0,1; by default 0
#   CONFIG_FILE  the job's TOML file; by default the built-in demo
set -euo pipefail
source "$(dirname "$0")/env.sh"

# exec, so that a signal to this script reaches torchrun, which gives the ranks time to save.
exec python -m torchtitan_packing train "$@"
