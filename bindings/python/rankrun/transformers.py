"""A callback with which Hugging Face's `Trainer` saves itself under `--checkpoint-mode app`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import SaveStrategy

from ._training import Stage, random_state, saves_itself, set_random_state


class SnapshotCallback(TrainerCallback):  # type: ignore[misc]
    """Lets a snapshot happen before each step, and has `trainer.train()` go on from the job's snapshot.

        trainer.add_callback(SnapshotCallback(trainer))

    That snapshot takes the place of `resume_from_checkpoint`. In any other mode the callback does nothing.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stage: Stage | None = None
        self._random_state: dict[str, Any] | None = None
        if saves_itself():
            trainer.train = functools.partial(self._train, trainer.train)

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        """Unlike the end of a step, this comes after the evaluation, and after what ends an epoch."""
        if self._random_state:
            # Trainer's own restore comes before it opens a new epoch's loader, which draws a seed.
            set_random_state(self._random_state)
            self._random_state = None
        if self._stage:
            self._stage.safe_point()

    def _train(
        self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any
    ) -> Any:
        options = self._trainer.args
        self._stage = Stage(options.world_size, self._save)
        if not (saved := self._stage.restored_from):
            return train(resume_from_checkpoint, *arguments, **keywords)
        [checkpoint] = saved.glob("checkpoint-*")
        if (own := saved / self._name_of_random_state()).exists():
            self._random_state = torch.load(own, weights_only=False)
        with mock.patch.object(options, "restore_callback_states_from_checkpoint", True):
            return train(str(checkpoint), *arguments, **keywords)

    def _save(self, directory: Path) -> None:
        trainer = self._trainer
        torch.save(random_state(), directory / self._name_of_random_state())
        # The user's own checkpoints stay as they are, and the best one stays the best.
        with mock.patch.multiple(
            trainer.args,
            output_dir=str(directory),
            save_strategy=SaveStrategy.NO,
            save_only_model=False,
            save_on_each_node=False,
            push_to_hub=False,
        ):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)

    def _name_of_random_state(self) -> str:
        return f"random-{self._trainer.args.process_index}.pt"
