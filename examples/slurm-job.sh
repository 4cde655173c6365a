#!/bin/bash
#SBATCH --requeue --open-mode=append
#
# A job that outlasts its wall-time limit:
#
#   sbatch --nodes 4 --ntasks 64 --time 12:00:00 slurm-job.sh ./solver input.dat
#
# rankrun saves the job shortly before the limit, and this script then requeues it. On scancel, requeue or
# preemption it is saved too, if that takes less than Slurm's KillWait. Submitted again, it carries on.

rankrun --checkpoint-dir snapshots --checkpoint-every 1h --resume "$@" &
launcher=$!

# Some sites signal only this shell. It has to stay until the snapshot is durable.
signalled=false
trap 'signalled=true; kill -TERM "$launcher" 2>/dev/null' TERM
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

# 75 means saved and stopped. After a signal, it is Slurm or the user who decides what comes next.
if ((status == 75)) && ! $signalled; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
