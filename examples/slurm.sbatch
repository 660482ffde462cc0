#!/bin/bash
#SBATCH --job-name=adjourn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=10
#SBATCH --signal=USR1@60

# sbatch --nodes=N examples/slurm.sbatch examples/preemption.py checkpoint.pt 100000
#
# One launcher on each node. A minute before the time is up, Slurm sends SIGUSR1 and
# should_stop() turns true. Raise RANKS_PER_NODE, or set it to `gpu`, to fit your nodes.

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun adjourn run \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-2}" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 9000))" \
    --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 \
    --report="report-$SLURM_JOB_ID.json" \
    "$@"
