#!/bin/bash
# Saves when it is pre-empted or its time is nearly up, and resumes when it runs again, on any number of tasks.
#
#   sbatch examples/slurm.sbatch data.path=corpus/web train.max_steps=100000
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# To the tasks only, five minutes before the limit: enough for one step and a checkpoint.
#SBATCH --signal=TERM@300

# This script gets the signal only when Slurm itself ends the job, and then Slurm decides whether it runs again.
trap 'ended_by_slurm=1' TERM

# A requeued job keeps its id, and so finds its checkpoints.
srun --kill-on-bad-exit python train.py "hydra.run.dir=outputs/$SLURM_JOB_ID" "$@"
status=$?

if [ "$status" -eq 143 ] && [ -z "$ended_by_slurm" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
