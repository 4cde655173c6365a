"""Saves a tensor of which each rank has a shard, with torch.distributed.checkpoint.

Each life checks what the last one left, adds one to it, takes a snapshot, and ends. The first two
lives give each rank a directory of its own, and later ones share one.
"""

import os
import sys
import time
from pathlib import Path

import rankrun
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

job = rankrun.Job.current()
is_shared = job.restarts >= 2
dist.init_process_group("gloo")
start = torch.arange(12.0)
state = {"weights": distribute_tensor(start.clone(), init_device_mesh("cpu", (job.size,)), [Shard(0)])}
if job.restored_from:
    checkpoint.load(state, checkpoint_id=job.restored_from / "model")
    owner = (job.restored_from / "owner").read_text()
    gains = (state["weights"].full_tensor() - start).unique().tolist()
    print(f"rank {job.rank} has {gains} and the file of {owner}")


def save(directory: Path) -> None:
    checkpoint.save(state, checkpoint_id=directory / "model")
    if not is_shared or job.rank == 0:
        (directory / "owner").write_text(f"rank {job.rank}")


(job.on_save_shared if is_shared else job.on_save)(save)
state["weights"] += 1
job.fence()
if job.rank == 0:
    job.request_snapshot()
while not job.safe_point():
    time.sleep(0.01)
dist.destroy_process_group()
# Gloo's threads may free their last tensor while Python shuts down, and then abort the process.
sys.stdout.flush()
os._exit(0)
