"""What the callbacks for training frameworks share."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

from ._native import Job
from .errors import InvalidError

_numbers = itertools.count()


class Stage:
    """One call of a trainer's `train` or `fit`, in a script that may make several.

    A restart runs the script from its start. The stages before the saved one are trained again, with no
    snapshots, so that the saved stage is not lost. The stages after it start afresh.
    """

    def __init__(self, world_size: int, save: Callable[[Path], object]) -> None:
        self._job, number = Job.current(), next(_numbers)
        if world_size != self._job.size:
            raise InvalidError(
                f"the trainer has {world_size} processes, and the job has {self._job.size} ranks\n"
                "  help: start a rank for each device, and give the trainer a distributed strategy"
            )
        saved = self._job.restored_from
        stages = (
            {int(path.name.removeprefix("stage-")): path for path in saved.glob("stage-*")} if saved else {}
        )
        #: What `save` wrote, if the job goes on in this stage.
        self.restored_from = stages.get(number)
        if stages:
            self._job.allow_snapshots(number >= max(stages))

        @self._job.on_save_shared
        def _(directory: Path) -> None:
            (directory := directory / f"stage-{number}").mkdir(exist_ok=True)
            save(directory)

    def safe_point(self) -> None:
        self._job.safe_point()


def saves_itself() -> bool:
    return Job.current().checkpoint_mode == "app"


def random_state() -> dict[str, Any]:
    """The state of the process's generators, and that of its own accelerator's."""
    state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "cpu": torch.get_rng_state()}
    return state | {name: module.get_rng_state() for name, module in _accelerators().items()}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for name, module in _accelerators().items():
        if name in state:
            module.set_rng_state(state[name])


def _accelerators() -> dict[str, Any]:
    device = torch.accelerator.current_accelerator(check_available=True)
    return {device.type: torch.get_device_module(device)} if device else {}
