"""Training for an elastic torchrun: it keeps a checkpoint, and goes on with any number of workers.

Rank 0 prints `world N` after each start's first step. It ends when a file `enough` exists.
"""

import datetime
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", "20"))))
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if Path("weights").exists():
    model.load_state_dict(torch.load("weights"))
is_over, is_new = torch.zeros(1), True
while not is_over:
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "weights.new")
        Path("weights.new").replace("weights")
        if is_new:
            print("world", dist.get_world_size(), flush=True)
        is_over[0], is_new = Path("enough").exists(), False
    dist.broadcast(is_over, 0)
    time.sleep(0.05)
dist.destroy_process_group()
# Gloo's threads may free their last tensor while Python shuts down, and then abort the process.
os._exit(0)
