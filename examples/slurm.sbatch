#!/bin/bash
#SBATCH --job-name=adjourn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=10
#SBATCH --signal=USR1@60

# sbatch --nodes=N examples/slurm.sbatch examples/preemption.py checkpoint.pt 100000
#
# One launcher on each node. Its ranks share that one task's CPUs and GPUs, so ask for all that they
# need: `RANKS_PER_NODE=gpu sbatch --gpus-per-node=8 --cpus-per-task=64 ...`. A minute before the
# time is up, Slurm sends SIGUSR1 and should_stop() turns true.

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Some versions of srun do not take this over from sbatch.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

srun adjourn run \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-2}" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 9000))" \
    --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 \
    --report="report-$SLURM_JOB_ID.json" \
    "$@"
