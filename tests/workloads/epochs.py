"""Trains a small model, with a CSV logger and rotating model files. It knows nothing of rankrun.

    epochs.py EPOCHS

Prints "epoch N" after each epoch.
"""

import csv
import sys
from pathlib import Path

import torch

KEPT_MODELS = 2
BATCHES = 200


def log_epoch(row):
    with open("epochs.csv", "a", newline="") as file:
        writer = csv.DictWriter(file, row)
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def save(state, epoch):
    models = Path("models")
    models.mkdir(exist_ok=True)
    partial, whole, latest = models / "partial", models / f"epoch-{epoch:03}.pt", models / "latest.pt"
    with partial.open("wb") as file:
        torch.save(state, file)
    partial.rename(whole)
    latest.unlink(missing_ok=True)
    latest.symlink_to(whole.name)
    for old in sorted(models.glob("epoch-*.pt"))[:-KEPT_MODELS]:
        old.unlink()


def main():
    torch.manual_seed(1)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with open("batches.csv", "w", newline="") as file:
        batches = csv.writer(file)
        for epoch in range(1, int(sys.argv[1]) + 1):
            for batch in range(BATCHES):
                inputs = torch.randn(32, 8)
                loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                batches.writerow([epoch, batch, loss.item()])
            log_epoch({"epoch": epoch, "loss": loss.item()})
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, epoch)
            # A running average of the weights lives only in its file, which is overwritten.
            average = model.state_dict()
            if epoch > 1:
                average = {name: (old + average[name]) / 2 for name, old in torch.load("average.pt").items()}
            torch.save(average, "average.pt")
            print(f"epoch {epoch}", flush=True)


main()
