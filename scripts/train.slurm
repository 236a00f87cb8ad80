#!/usr/bin/env bash
# Build the data on a login node first. Options before the script's name replace those below.
#   prisme run pilot-103m --out RUN --stage data
#   sbatch scripts/train.slurm pilot-103m --out RUN [--seed N] [--system NAME]
#SBATCH --job-name=prisme
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

ranks=${RANKS_PER_NODE:-$SLURM_GPUS_ON_NODE}
export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1
export HEAD_NODE WORLD=$((SLURM_NNODES * ranks))
export OMP_NUM_THREADS=$(((SLURM_CPUS_PER_TASK + ranks - 1) / ranks))
HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Slurm requeues a job that is preempted, but not one that runs out of time.
save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the step alone, whose ranks save and stop
  wait || true
  scontrol requeue "$SLURM_JOB_ID"
}
trap 'save_and_requeue; exit' USR1

# Single quotes, so that each node fills in its own SLURM_NODEID. In the background, since a shell
# runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch \
  --config_file "${ACCELERATE_CONFIG:-configs/accelerate/gpus.yaml}" \
  --num_machines "$SLURM_NNODES" --num_processes "$WORLD" --machine_rank "$SLURM_NODEID" \
  --main_process_ip "$HEAD_NODE" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  -m prisme_hf run "$@" --world-size "$WORLD" \
  --stage A --stage B --stage C --stage D --stage eval --stage bench --stage report' prisme "$@" &
wait $!
