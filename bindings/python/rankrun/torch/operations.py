"""PyTorch's collectives in terms of a context's. Each blocks, and takes tensors of any layout.

A contiguous tensor is used where it lies. Any other, and a list of them, goes through a copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._native import Context
from ..errors import InvalidError

Tensors = Sequence[Tensor]


class UnfitError(InvalidError):
    """Arguments that were turned down before the context saw them."""


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose memory is its elements in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


@contextmanager
def _written(tensor: Tensor) -> Iterator[Tensor]:
    room = dense(tensor)
    yield room
    if room is not tensor:
        tensor.copy_(room)


@contextmanager
def _written_as_one(tensors: Tensors) -> Iterator[Tensor]:
    counts = _counts(tensors)
    room = tensors[0].new_empty(sum(counts))
    yield room
    for tensor, part in zip(tensors, room.split(counts), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _joined(tensors: Tensors) -> Tensor:
    _counts(tensors)
    return dense(torch.cat([tensor.reshape(-1) for tensor in tensors]))


def _require_equal(shares: Tensors) -> None:
    if len({share.numel() for share in shares}) > 1:
        raise UnfitError("gather and scatter need tensors of one size")


def _counts(tensors: Tensors) -> list[int]:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise UnfitError("a list needs at least one tensor, and one dtype for all")
    return [tensor.numel() for tensor in tensors]


def allreduce(context: Context, tensors: Tensors, op: Any) -> None:
    if len(tensors) > 1 and len({tensor.dtype for tensor in tensors}) == 1:
        with _written_as_one(tensors) as room:
            context.allreduce(room.copy_(_joined(tensors)), op)
        return
    for tensor in tensors:
        if tensor.is_sparse:
            _sparse_sum(context, tensor, op)
        else:
            with _written(tensor) as room:
                context.allreduce(room, op)


def _sparse_sum(context: Context, tensor: Tensor, op: Any) -> None:
    """Every rank gathers all entries, and adds them in the same order."""
    if op != "sum":
        raise UnfitError(f"sparse tensors have a sum, but no {op}")
    mine, counts = tensor.coalesce(), torch.empty(context.size, dtype=torch.int64)
    context.allgather(torch.tensor([len(mine.values())]), counts)

    def gathered(rows: Tensor) -> Tensor:
        room = rows.new_empty(int(counts.sum()), *rows.shape[1:])
        context.allgather(dense(rows), room, (counts * math.prod(rows.shape[1:])).tolist())
        return room

    indices, values = gathered(mine.indices().t()).t(), gathered(mine.values())
    tensor.copy_(torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce())


def reduce(context: Context, tensor: Tensor, root: int, op: Any) -> None:
    with _written(tensor) as room:
        context.reduce(room, root, op)


def broadcast(context: Context, tensor: Tensor, root: int) -> None:
    if context.rank == root:
        context.broadcast(dense(tensor), root)
        return
    with _written(tensor) as room:
        context.broadcast(room, root)


def allgather(context: Context, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    for shares, tensor in zip(outputs, inputs, strict=True):
        with _written_as_one(shares) as room:
            context.allgather(dense(tensor), room, _counts(shares))


def allgather_single(context: Context, outputs: Tensors, inputs: Tensors) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        with _written(output) as room:
            context.allgather(dense(tensor), room)


def reduce_scatter(context: Context, outputs: Tensors, inputs: Sequence[Tensors], op: Any) -> None:
    for output, shares in zip(outputs, inputs, strict=True):
        with _written(output) as room:
            context.reduce_scatter(_joined(shares), room, op, _counts(shares))


def reduce_scatter_single(context: Context, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        with _written(output) as room:
            context.reduce_scatter(dense(tensor), room, op)


def gather(context: Context, outputs: Tensors, tensor: Tensor, root: int) -> None:
    if context.rank != root:
        context.gather(dense(tensor), None, root)
        return
    _require_equal(outputs)
    with _written_as_one(outputs) as room:
        context.gather(dense(tensor), room, root)


def scatter(context: Context, output: Tensor, inputs: Tensors, root: int) -> None:
    _require_equal(inputs)
    with _written(output) as room:
        context.scatter(_joined(inputs) if context.rank == root else None, room, root)


def alltoall(context: Context, outputs: Tensors, inputs: Tensors) -> None:
    with _written_as_one(outputs) as room:
        context.alltoall(_joined(inputs), room, _counts(inputs), _counts(outputs))


def alltoall_single(
    context: Context, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
) -> None:
    # One rank may state its equal shares while another does not, so all count.
    def counts(whole: Tensor, rows: list[int]) -> list[int]:
        return [
            count * math.prod(whole.shape[1:])
            for count in rows or [len(whole) // context.size] * context.size
        ]

    with _written(output) as room:
        context.alltoall(dense(tensor), room, counts(tensor, input_rows), counts(output, output_rows))
