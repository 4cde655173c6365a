"""What `import torch` runs, through an entry point. An error here would fail that import."""

from __future__ import annotations

from datetime import timedelta
from typing import Any


def register() -> None:
    """Makes `init_process_group("rankrun")` work."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("rankrun", _create, devices=["cpu"])


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from rankrun.torch.group import ProcessGroup

    return ProcessGroup(store, rank, size, timeout)
