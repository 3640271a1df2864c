#!/usr/bin/env bash
# Trains on several nodes. Submit it from the checkout; further arguments go to the trainer:
#   CONFIG_FILE=configs/llama3_8b.toml sbatch --nodes=4 scripts/train.slurm --job.dump_folder /shared/run1
#
# Ten minutes before the time limit, or on preemption, the ranks finish their step and save. The job is then
# requeued, and resumes. `scancel --signal=TERM JOB` saves and stops for good.
# NGPU is the number of ranks on each node. The default is one for each GPU.
#SBATCH --job-name=torchtitan_packing
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source scripts/env.sh

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-570}

partition=$(scontrol show partition "${SLURM_JOB_PARTITION:-}" || true)
if [[ $partition == *GraceTime=0[[:space:]]* && $partition =~ PreemptMode=[A-Z,]*(REQUEUE|CANCEL) ]]; then
    echo "Warning: This partition's GraceTime is 0. Unless your QOS has one, a preempted job is killed after" \
        "KillWait (30 s by default). If a save takes longer, ask for a GraceTime or lower checkpoint.interval." >&2
fi

out_of_time= status=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # A preemption may signal this script too, which must outlive the save.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m torchtitan_packing.training.launch \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${NGPU:-gpu}" \
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="${hosts%%$'\n'*}:${RDZV_PORT:-29500}" \
    -m torchtitan_packing.train ${CONFIG_FILE:+--job.config_file "$CONFIG_FILE"} --checkpoint.enable "$@" &
wait $! || true  # The trap ends this wait early. The second one lasts until the ranks have saved.
wait $! || status=$?

if ((status)) && [[ $out_of_time || $(scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
