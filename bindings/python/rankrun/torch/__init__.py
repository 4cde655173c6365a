"""The backend for `torch.distributed`, and PyTorch's stores as places to meet."""

from .group import ProcessGroup
from .store import TorchStore

__all__ = ["ProcessGroup", "TorchStore"]
