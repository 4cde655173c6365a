"""The process group: the methods that PyTorch calls, and whether each runs now or on the group's thread."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Context, Transfer
from ..errors import Error, InvalidError
from . import operations
from .store import TorchStore
from .work import Collective, Finished, Message, Worker

_NAMES = {
    "SUM": "sum",
    "AVG": "average",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# An op's hash is its number, and the shortest way through PyTorch's bindings to tell which it is.
_OPS: dict[int, Any] = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, key))): name for key, name in _NAMES.items()
}
_FINISHED = Finished()
_NO_TIMEOUT = timedelta(0)


def _op(opts: Any) -> Any:
    """PyTorch's methods take options, an op in their place, or neither."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    # The context turns an unknown one down, and tells the other ranks.
    return _OPS.get(hash(op)) or str(getattr(op, "op", op))


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise InvalidError(f"the rankrun backend takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What `init_process_group("rankrun")` and `new_group` make."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._context = Context(rank, size, TorchStore(store), timeout=timeout.total_seconds())
        self._worker = Worker(self._context)
        self._unfinished, self._allreduce = self._worker.unfinished, self._context.allreduce
        # Callers drop the work of a send, which would cancel it.
        self._transfers: list[Transfer] = []
        self._sweep_at = 0
        self._name = self._description = ""

    def _run(
        self, opts: Any, outputs: list[Tensor], operation: Callable[..., None], *arguments: Any
    ) -> dist.Work:
        context = self._context
        if (timeout := getattr(opts, "timeout", None)) and timeout > _NO_TIMEOUT:
            context = context.with_timeout(timeout.total_seconds())

        def run() -> None:
            # The one mode in which any tensor may be written, whatever mode made it.
            with torch.inference_mode():
                try:
                    operation(context, *arguments)
                except Exception as error:
                    # Otherwise the other ranks would take this one's next collective for this one.
                    if isinstance(error, operations.UnfitError) or not isinstance(error, Error):
                        context._refuse()
                    raise

        is_async = getattr(opts, "asyncOp", True)
        if not is_async and not self._unfinished:
            run()
            return _FINISHED
        self._worker.submit(work := Collective(run, outputs))
        if not is_async:
            work.wait()
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        # Latency counts here: each look at `opts` costs about as much as a small allreduce.
        if (
            type(opts) is dist.AllreduceOptions
            and not (opts.asyncOp or self._unfinished)
            and len(tensors) == 1
            and opts.timeout <= _NO_TIMEOUT
        ):
            tensor, op = tensors[0], _OPS.get(hash(opts.reduceOp))
            if op and tensor.is_contiguous():
                self._allreduce(tensor, op)
                return _FINISHED
        return self._run(opts, tensors, operations.allreduce, [_only(tensors)], _op(opts))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(opts, tensors, operations.allreduce, list(tensors), _op(opts))

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(opts, tensors, operations.reduce, _only(tensors), _root(opts), _op(opts))

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(opts, tensors, operations.broadcast, _only(tensors), _root(opts))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(opts, _only(outputs), operations.allgather, outputs, inputs)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        """Here `outputs` has a list for each rank, and not for each input."""
        flat = [tensor for tensors in outputs for tensor in tensors]
        return self._run(opts, flat, operations.allgather, list(zip(*outputs, strict=True)), inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._run(opts, outputs, operations.allgather_single, outputs, inputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        return self._run(opts, outputs, operations.reduce_scatter, outputs, inputs, _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._run(opts, outputs, operations.reduce_scatter_single, outputs, inputs, _op(opts))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        shares = _only(outputs) if outputs else []
        return self._run(opts, shares, operations.gather, shares, _only(inputs), _root(opts))

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:
        shares = _only(inputs) if inputs else []
        return self._run(opts, outputs, operations.scatter, _only(outputs), shares, _root(opts))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(opts, outputs, operations.alltoall, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> dist.Work:
        return self._run(opts, [output], operations.alltoall_single, output, input, output_rows, input_rows)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run(opts, [], Context.barrier)

    # The names that other releases of PyTorch call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        tensor = operations.dense(_only(tensors).detach())
        return Message(self._kept(self._context.start_send(tensor, rank, tag)))

    def recv(self, tensors: list[Tensor], rank: int | None, tag: int) -> dist.Work:
        tensor = _only(tensors).detach()
        room = operations.dense(tensor)
        transfer = self._kept(self._context.start_recv(room, rank, tag))
        return Message(transfer, None if room is tensor else lambda: tensor.copy_(room))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _kept(self, transfer: Transfer) -> Transfer:
        # Sweeping only when the list has doubled keeps many open transfers from costing their square.
        if len(self._transfers) >= self._sweep_at:
            self._transfers = [other for other in self._transfers if not other.test()]
            self._sweep_at = 2 * len(self._transfers)
        self._transfers.append(transfer)
        return transfer

    def shutdown(self) -> None:
        self._worker.stop()

    def abort(self) -> None:
        self._context.abort()
        self._worker.stop()

    def getBackendName(self) -> str:
        return "rankrun"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
