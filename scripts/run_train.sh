#!/usr/bin/env bash
# Trains on this machine. Further arguments go to the trainer:
#   NGPU=2 CONFIG_FILE=configs/debug_model.toml scripts/run_train.sh --training.steps 10
#
#   NGPU         ranks to start; by default one a GPU, or 1 with no GPU
#   LOG_RANK     the ranks that print, such as 0,1; by default 0
#   CONFIG_FILE  the job's TOML file; by default the built-in demo
set -euo pipefail
source "$(dirname "$0")/env.sh"

NGPU=${NGPU:-auto}
if [[ $NGPU == auto ]]; then
    NGPU=$(python -c 'import torch; print(torch.cuda.device_count() or 1)')
elif [[ ! $NGPU =~ ^[1-9][0-9]*$ ]]; then
    echo "error: NGPU is '$NGPU'; it should be the number of ranks to start, 1 or more." >&2
    exit 1
fi

# exec, so that a signal to this script reaches torchrun, which gives the ranks time to save.
exec python -m torchtitan_packing.training.launch --standalone --nproc_per_node="$NGPU" \
    -m torchtitan_packing.train ${CONFIG_FILE:+--job.config_file "$CONFIG_FILE"} "$@"
