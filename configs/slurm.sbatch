#!/bin/bash
# ZeRO-3 on several nodes: sbatch configs/slurm.sbatch recipe.yaml /shared/runs/mine
# The work folder must be on a disk that all nodes share. Submitting the same line again goes on where the job stopped.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# Ten minutes before the limit, every rank finishes its step and a checkpoint is saved.
#SBATCH --signal=USR1@600
#SBATCH --requeue

master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One launcher a node. They meet at the first node, and agree on their order there.
srun tunerhub train "$1" --work-dir "$2" --resume \
    --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$master:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --cfg train.hooks.deepspeed.stage=3
