"""A callback with which Lightning's `Trainer` saves itself under `--checkpoint-mode app`.

Lightning's own resumption starts the epoch's loader over, draws other random numbers, and may skip a
validation or a step of the schedulers. None of its hooks comes between two whole steps either. So the
callback wraps methods of its loops.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ._training import Stage, random_state, saves_itself, set_random_state
from .errors import InvalidError

CHECKPOINT = "trainer.ckpt"


class SnapshotCallback(Callback):  # type: ignore[misc]
    """Lets a snapshot happen before each step, and has `trainer.fit()` go on from the job's snapshot.

        trainer = Trainer(callbacks=[SnapshotCallback()])

    That snapshot takes the place of `ckpt_path`. In any other mode the callback does nothing.
    """

    def __init__(self) -> None:
        self._fit: _Fit | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and saves_itself():
            self.teardown(trainer, pl_module, stage)
            self._fit = _Fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit:
            self._fit.wrappers.close()
            self._fit = None


class _Fit:
    """One call of `fit`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._stage = trainer, Stage(trainer.world_size, self._save)
        # The generators' states at the moments that decide the order of this epoch's data.
        self._moments: dict[str, Any] = {}
        saved = self._stage.restored_from
        self._is_catching_up = saved is not None
        if saved and (own := saved / self._name_of_moments()).exists():
            self._moments = torch.load(own, weights_only=False)

        self.wrappers = contextlib.ExitStack()
        wrappers: list[tuple[object, str, Callable[..., None]]] = [
            (trainer._checkpoint_connector, "resume_start", self._load),
            (trainer.fit_loop, "setup_data", self._setup_data),
            (trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch),
            (trainer.fit_loop.epoch_loop, "advance", self._advance),
        ]
        for owner, name, wrapper in wrappers:
            wrapped = functools.partial(wrapper, getattr(owner, name))
            self.wrappers.enter_context(mock.patch.object(owner, name, wrapped))

    def _save(self, directory: Path) -> None:
        trainer = self._trainer
        # A strategy that shards has every rank write to rank 0's path.
        is_shared = trainer.strategy.reduce_boolean_decision(
            trainer.strategy.broadcast(directory) == directory
        )
        self._pass("snapshot")
        torch.save(self._moments, directory / self._name_of_moments())
        trainer.save_checkpoint(directory / CHECKPOINT, weights_only=False)
        if not is_shared and (directory / CHECKPOINT).is_dir():
            raise InvalidError("this strategy needs a checkpoint directory that all hosts share")

    def _load(self, resume_start: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if saved := self._stage.restored_from:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
            resume_start(saved / CHECKPOINT, weights_only=False)
        else:
            resume_start(*arguments, **keywords)

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        """This opens the first epoch's loader."""
        if self._trainer.train_dataloader is None:
            self._pass("setup")
        setup_data()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        """This opens the loader of each later epoch."""
        self._pass("opening")
        if not self._is_catching_up:
            start(fetcher)
            self._pass("first batch")
            return

        loop = self._trainer.fit_loop
        if not all(hasattr(loader, "load_state_dict") for loader in fetcher.combined_loader.flattened):
            if self._trainer.current_epoch > 0:
                iter(fetcher)
            self._pass("first batch")
            fetched = fetcher.fetched
            for _ in range(loop.epoch_loop.batch_progress.current.ready):
                next(fetcher, None)
            fetcher.fetched = fetched
        start(fetcher)
        self._pass("snapshot")
        # Everything is now as it was, and Lightning has nothing to make up for.
        for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
            each._restarting = False
        self._is_catching_up = False

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # No checkpoint holds gradients that are being accumulated.
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if done % self._trainer.accumulate_grad_batches == 0:
            self._stage.safe_point()
        advance(fetcher)

    def _pass(self, moment: str) -> None:
        """Notes the generators' states, or puts back those that were noted at this moment."""
        combined = self._trainer.fit_loop._combined_loader
        loaders = combined.flattened if combined is not None else []
        owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
        generators = [
            it for owner in owners if isinstance(it := getattr(owner, "generator", None), torch.Generator)
        ]
        if not self._is_catching_up:
            self._moments[moment] = (random_state(), [generator.get_state() for generator in generators])
        elif moment in self._moments:
            common, own = self._moments[moment]
            set_random_state(common)
            for generator, state in zip(generators, own, strict=False):
                generator.set_state(state)

    def _name_of_moments(self) -> str:
        return f"random-{self._trainer.global_rank}.pt"
