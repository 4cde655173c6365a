"""Makes contexts before, during and after a group of PyTorch's, which wants the same port.

With an argument, the first attempt fails, for the launcher to restart. Each rank prints `neighbours ok`.
"""

import os
import sys

import rankrun
import torch
import torch.distributed as dist
from checks import raises
from rankrun.torch import TorchStore


def check(context):
    context.allreduce(ones := torch.ones(3, dtype=torch.bfloat16))
    assert ones.tolist() == [context.size] * 3
    return context


rank, size, store = rankrun.Store.from_env()
assert store.get(f"left/{rank}") is None
store.set(f"left/{rank}", bytes(range(256)) * 4096)
assert len(store.wait(f"left/{(rank + 1) % size}")) == 1 << 20
with raises(TimeoutError):
    store.wait("never", timeout=0.001)
first = check(rankrun.Context(rank, size, store, timeout=120))
if sys.argv[1:] and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(1)

dist.init_process_group("rankrun")
check(rankrun.Context.from_env(timeout=120))
theirs = dist.FileStore("torch-store", -1)
check(rankrun.Context(rank, size, theirs, timeout=120))
TorchStore(theirs).set(str(rank), b"\0")
assert TorchStore(theirs).wait("0") == b"\0"
with raises(rankrun.TimeoutError):
    TorchStore(theirs).wait("never", timeout=0.001)
for wrong in torch.ones(4)[::2], torch.ones(1, dtype=torch.cfloat).conj(), torch.ones(1).to_sparse():
    with raises(rankrun.InvalidError):
        first.allreduce(wrong)
dist.barrier()
dist.destroy_process_group()
check(rankrun.Context.from_env(timeout=120))
print("neighbours ok")
