#!/bin/bash
# Runs ddp_lanes.py under Slurm until it has finished, on as many nodes as are free.
# That makes 4, 8 or 12 ranks, and each of these divides its 24 lanes.
#
#SBATCH --nodes=1-3
#SBATCH --ntasks-per-node=4
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, Slurm sends SIGUSR1 to every task.
#SBATCH --signal=USR1@300

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500

# Slurm starts the ranks itself, so the signal reaches them and their exit code comes back.
srun bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python ddp_lanes.py "text/*.txt" checkpoints'
status=$?

# 138 and 143 are 128 plus SIGUSR1 and SIGTERM: the loop has saved, and has more to do.
if [[ $status == 138 || $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
