"""trainers FRAMEWORK [OPTION=VALUE]...: trains a tiny model with dropout, and prints its digest.

steps=A,B...   the job is saved after step A and dies two steps later; in its next life the same for B
workers=N      the loader's processes
stages=N       how many trainers run one after the other, of which the last is the one that dies
"""

import hashlib
import os
import signal
import sys

import rankrun
import torch

OPTIONS = dict(word.split("=") for word in sys.argv[2:])
WORKERS, STAGES = int(OPTIONS.get("workers", 0)), int(OPTIONS.get("stages", 1))
STEPS = [int(step) for step in OPTIONS.get("steps", "").split(",") if step]
# With two ranks, two samples in a batch and two batches in a step, an epoch has 5 steps.
SAMPLES, EPOCHS = 40, 4

job = rankrun.Job.current()
steps_done = []


def after_step(stage: int, step: int) -> None:
    steps_done.append(step)
    if stage < STAGES - 1 or job.restarts >= len(STEPS):
        return
    if step == STEPS[job.restarts]:
        # So that the snapshot is at the next safe point, or at worst the one after.
        job.fence()
        if job.rank == 0:
            job.request_snapshot()
        job.fence()
    elif step == STEPS[job.restarts] + 2 and job.rank == job.size - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def with_transformers() -> torch.nn.Module:
    import transformers
    from rankrun.transformers import SnapshotCallback

    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (SAMPLES, 8))]
    for stage in range(STAGES):

        class Fate(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, stage=stage, **keywords):
                after_step(stage, state.global_step)

        options = transformers.TrainingArguments(
            f"output-{os.environ['RANKRUN_JOB']}",
            use_cpu=True,
            ddp_backend="gloo" if job.size > 1 else None,
            ddp_find_unused_parameters=False,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            dataloader_num_workers=WORKERS,
            num_train_epochs=EPOCHS,
            learning_rate=0.01,
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0, "threshold": 0.5, "factor": 0.7},
            eval_strategy="epoch",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, options, train_dataset=data, eval_dataset=data[:4], callbacks=[Fate]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(SnapshotCallback(trainer))
        trainer.train()
    return model


def with_lightning() -> torch.nn.Module:
    import lightning
    from rankrun.lightning import SnapshotCallback

    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + torch.rand(8) / 10

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 8)
            )

        def training_step(self, batch):
            return (self.layers(batch) - batch).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 2:
                after_step(stage, self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.5, factor=0.7
            )
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}

    model, data = Model(), Noisy(torch.randn(SAMPLES, 8))
    for stage in range(STAGES):  # noqa: B007 (the model reads it)
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp" if job.size > 1 else "auto",
            devices=int(os.environ["LOCAL_WORLD_SIZE"]),
            num_nodes=len(job.hosts),
            max_epochs=EPOCHS,
            accumulate_grad_batches=2,
            limit_val_batches=2,
            callbacks=[SnapshotCallback()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=WORKERS)
        trainer.fit(model, loader, torch.utils.data.DataLoader(data, 2))
    return model


torch.manual_seed(0)
trained = {"transformers": with_transformers, "lightning": with_lightning}[sys.argv[1]]()
if job.rank == 0:
    digest = hashlib.sha256(b"".join(part.detach().numpy().tobytes() for part in trained.parameters()))
    print(f"digest {digest.hexdigest()}\nthis life took {len(steps_done)} steps")
# Gloo's threads may free their last tensor while Python shuts down, and then abort the process.
sys.stdout.flush()
os._exit(0)
