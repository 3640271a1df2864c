#!/usr/bin/env bash
# Trains on several nodes. Submit it from the checkout; further arguments go to the trainer:
#   CONFIG_FILE=configs/llama3_8b.toml sbatch --nodes=4 scripts/train.slurm --job.dump_folder /shared/run1
#
# Ten minutes before the time limit, Slurm sends SIGTERM to each node's torchrun, and the ranks finish their
# step and save. `scancel --signal=TERM JOB` does the same at any time. The same command then resumes.
# NGPU is the number of ranks a node; by default one a GPU.
#SBATCH --job-name=torchtitan_packing
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --signal=TERM@600
#SBATCH --open-mode=append
set -euo pipefail
source scripts/env.sh

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-570}

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m torchtitan_packing.training.launch \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${NGPU:-gpu}" \
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="${hosts%%$'\n'*}:${RDZV_PORT:-29500}" \
    -m torchtitan_packing.train ${CONFIG_FILE:+--job.config_file "$CONFIG_FILE"} --checkpoint.enable "$@"
