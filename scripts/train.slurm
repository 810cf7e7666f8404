#!/usr/bin/env bash
# sbatch scripts/train.slurm --config recipes/main.yaml --data.train SHARDS --out SHARED_FOLDER
# A job that is preempted saves on SIGTERM, and resumes when it is queued again.
#SBATCH --job-name=dsclip
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" dsclip train "$@"
