#!/bin/bash
#SBATCH --job-name=adjourn
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=10
#SBATCH --signal=USR1@60
#SBATCH --no-kill

# SPARES=1 sbatch --nodes=N examples/slurm_spares.sbatch train.py
#
# As slurm.sbatch, but of the N nodes, SPARES stand by. With --no-kill the allocation outlasts a node
# that fails. Each launcher is a job step of its own, since Slurm ends every step on such a node.

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
report="report-$SLURM_JOB_ID.json"
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

for node in "${nodes[@]}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" adjourn run \
        --nnodes="$((${#nodes[@]} - ${SPARES:-1}))" \
        --nproc-per-node="${RANKS_PER_NODE:-2}" \
        --rdzv-backend=c10d \
        --rdzv-endpoint="${nodes[0]}:$((20000 + SLURM_JOB_ID % 9000))" \
        --rdzv-id="$SLURM_JOB_ID" \
        --max-restarts=3 \
        --report="$report" \
        "$@" &
done
wait

# The status of a launcher that was lost or left out is not the job's.
exit "$(python3 -c 'import json, sys; print(json.load(sys.stdin)["exit_code"])' < "$report" || echo 1)"
