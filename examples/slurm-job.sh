#!/bin/bash
#SBATCH --requeue --open-mode=append
#
# A job that outlasts its wall-time limit:
#
#   sbatch --nodes 4 --ntasks 64 --time 12:00:00 slurm-job.sh ./solver input.dat
#
# rankrun saves the job shortly before the limit, and this script then requeues it. On scancel, requeue or
# preemption it is saved too, if that takes less than Slurm's KillWait. Submitted again, it carries on.

# Each task of an array has its own snapshots. One has the whole array's number, so it is named by its index.
snapshots=snapshots job=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_TASK_ID ]]; then
    snapshots=snapshots-$SLURM_ARRAY_TASK_ID job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

rankrun --checkpoint-dir "$snapshots" --checkpoint-every 1h --resume "$@" &
launcher=$!

# Most sites signal this shell and not its children, which Slurm kills once it exits. So it has to stay.
signalled=false
trap 'signalled=true; kill -TERM "$launcher" 2>/dev/null' TERM
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

# 75 means saved and stopped. After a signal, it is Slurm or the user who decides what comes next.
if ((status == 75)) && ! $signalled; then
    scontrol requeue "$job"
fi
exit "$status"
