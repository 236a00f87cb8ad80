#!/usr/bin/env bash
# NOT RUN on a real cluster. Build the data on a login node first:
#   prisme run pilot-103m --out RUN --stage data
#   sbatch scripts/train.slurm pilot-103m --out RUN [--seed N] [--system NAME]
#SBATCH --job-name=prisme
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1
export HEAD_NODE WORLD=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))
HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Single quotes, so that each node fills in its own SLURM_NODEID.
srun bash -c 'exec accelerate launch \
  --config_file "${ACCELERATE_CONFIG:-configs/accelerate/gpus.yaml}" \
  --num_machines "$SLURM_NNODES" --num_processes "$WORLD" --machine_rank "$SLURM_NODEID" \
  --main_process_ip "$HEAD_NODE" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  -m prisme_hf run "$@" --world-size "$WORLD" \
  --stage A --stage B --stage C --stage D --stage eval --stage bench --stage report' prisme "$@"
