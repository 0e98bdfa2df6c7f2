#!/bin/bash
# Trains on two hosts of eight GPUs. The arguments are those of `dlrm train`:
#   sbatch scripts/train.slurm configs/mlperf.yaml --train /shared/store --out /shared/runs/mlperf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=TERM@300

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun passes SIGTERM on, and kills its workers 30 seconds later. A save that takes longer is
# lost, and the job resumes from the checkpoint before it.
srun .venv/bin/torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_host:29400" \
  scripts/train.py "$@"
