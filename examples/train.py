"""A PyTorch loop that saves its own state, and so can be stopped, moved and recovered on GPUs too.

rankrun -n 2 --checkpoint-dir snaps --checkpoint-mode app --checkpoint-every 10m python train.py [STEPS]
"""

import os
import sys
from pathlib import Path

import rankrun
import torch
import torch.distributed as dist

FEATURES, BATCH = 32, 64


def train(steps: int, device: torch.device) -> None:
    job = rankrun.Job.current()
    torch.manual_seed(0)
    truth = torch.randn(FEATURES, 1).to(device) / FEATURES**0.5
    layers = torch.nn.Sequential(torch.nn.Linear(FEATURES, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(layers.to(device).parameters(), lr=0.05, momentum=0.9)
    data, step = torch.Generator().manual_seed(1 + job.rank), 0

    if job.restored_from:
        state = torch.load(Path(job.restored_from, "state.pt"), map_location="cpu")
        layers.load_state_dict(state["layers"])
        optimizer.load_state_dict(state["optimizer"])
        data.set_state(state["data"])
        step = state["step"]
        print(f"rank {job.rank} goes on from step {step} on {device.type}", file=sys.stderr)

    def save(directory: Path) -> None:
        parts = {"layers": layers.state_dict(), "optimizer": optimizer.state_dict(), "data": data.get_state()}
        torch.save({**parts, "step": step}, Path(directory, "state.pt"))

    job.on_save(save)
    model = torch.nn.parallel.DistributedDataParallel(layers)
    while step < steps:
        inputs = torch.randn(BATCH, FEATURES, generator=data).to(device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), torch.sin(inputs @ truth)).backward()
        optimizer.step()
        step += 1
        if job.rank == 0 and step % 100 == 0:
            print(f"step {step}", flush=True)
        job.safe_point()
    if job.rank == 0:
        print(f"weights {sum(part.double().abs().sum().item() for part in layers.parameters())!r}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    dist.init_process_group("nccl" if has_gpu else "rankrun", device_id=device if has_gpu else None)
    train(int(sys.argv[1]) if sys.argv[1:] else 1000, device)
    dist.destroy_process_group()
