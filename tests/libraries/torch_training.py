"""Trains with DDP and both FSDPs on the PyTorch backend, against one process that has all the data.

Each rank prints `training ok`.
"""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

torch.set_num_threads(1)
dist.init_process_group("rankrun")
RANK, SIZE = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
INITIAL = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 1))
BATCHES = torch.randn(5, SIZE, 4, 7)


def train(model, ranks=RANK):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs in BATCHES[:, ranks]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sum(-1, keepdim=True).sin()).backward()
        optimizer.step()
    return model


expected = list(train(copy.deepcopy(INITIAL), slice(None)).parameters())
assert not torch.allclose(expected[0], INITIAL[0].weight)

for options in {}, {"find_unused_parameters": True}, {"static_graph": True, "bucket_cap_mb": 1e-4}:
    model = train(nn.parallel.DistributedDataParallel(copy.deepcopy(INITIAL), **options))
    assert_close(list(model.parameters()), expected)

model = train(FullyShardedDataParallel(copy.deepcopy(INITIAL), device_id=torch.device("cpu")))
with FullyShardedDataParallel.summon_full_params(model):
    assert_close(list(model.parameters()), expected)

model, mesh = copy.deepcopy(INITIAL), init_device_mesh("cpu", (SIZE,))
for part in model[0], model:
    fully_shard(part, mesh=mesh)
state = train(model).state_dict()
checkpoint.save(state, checkpoint_id=sys.argv[1])
state = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
checkpoint.load(state, checkpoint_id=sys.argv[1])
assert_close([tensor.full_tensor() for tensor in state.values()], expected)

dist.destroy_process_group()
print("training ok")
