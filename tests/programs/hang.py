"""hang.py HOW RANK: as hang.c, under Gloo. With "loader", that rank's DataLoader has a worker that sleeps."""

import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

how, odd = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank, tensor = dist.get_rank(), torch.zeros(1)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(999 * (rank == odd and index == 2))
        return index


def take_twice(lock):
    with lock, lock:
        pass


def train():
    dist.all_reduce(tensor)
    if how == "receive" and rank in (odd, odd + 1):
        dist.recv(tensor, 2 * odd + 1 - rank)
    if how == "lock" and rank == odd:
        take_twice(threading.Lock())
    if how == "stop" and rank == odd:
        os.kill(os.getpid(), signal.SIGSTOP)
    for _ in torch.utils.data.DataLoader(Data(), num_workers=1) if how == "loader" else ():
        dist.all_reduce(tensor)
    if not (how == "skip" and rank == odd):
        dist.all_reduce(tensor)
    dist.barrier(group=last)


last = dist.new_group()
train()
