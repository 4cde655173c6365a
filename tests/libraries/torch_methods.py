"""Holds every method of the PyTorch backend against a plain reference. Each rank prints `methods ok`."""

import functools
import itertools
import sys
import warnings
from datetime import timedelta

import rankrun
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

warnings.simplefilter("ignore", FutureWarning)
torch.set_num_threads(1)
assert "rankrun.torch" not in sys.modules
dist.init_process_group("rankrun")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, LAST = range(SIZE), SIZE - 1
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE

equal = functools.partial(assert_close, rtol=0, atol=0)


def of(rank, length=6, dtype=torch.float32):
    """What `rank` contributes. The numbers are small, so that every type holds the results exactly."""
    return ((torch.arange(length * 2) * (rank + 2) + rank) % 5).reshape(length, 2).to(dtype)


def total(length=6):
    return sum(of(rank, length) for rank in RANKS)


def dense(tensor):
    return tensor


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def transposed(tensor):
    return tensor.t().contiguous().t()


def check_reductions():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    cases = [
        (ReduceOp.SUM, torch.add, [*floats, *integers, torch.bool, torch.complex64]),
        (ReduceOp.PRODUCT, torch.mul, [*floats, *integers, torch.bool]),
        (ReduceOp.MIN, torch.minimum, [*floats, *integers, torch.bool]),
        (ReduceOp.MAX, torch.maximum, [*floats, *integers, torch.bool]),
        (ReduceOp.BAND, torch.bitwise_and, [*integers, torch.bool]),
        (ReduceOp.BOR, torch.bitwise_or, [*integers, torch.bool]),
        (ReduceOp.BXOR, torch.bitwise_xor, [*integers, torch.bool]),
    ]
    for op, combine, dtypes in cases:
        for dtype in dtypes:
            tensor = of(RANK, dtype=dtype)
            dist.all_reduce(tensor, op)
            expected = functools.reduce(combine, [of(rank, dtype=dtype) for rank in RANKS])
            equal(tensor.view(torch.uint8), expected.view(torch.uint8), msg=f"{op} of {dtype}")
    tensor = of(RANK) * SIZE
    dist.all_reduce(tensor, ReduceOp.AVG)
    assert_close(tensor, total())
    for length in 0, 1, 100_003:
        tensor = of(RANK, length).requires_grad_()
        dist.all_reduce(tensor)
        equal(tensor.detach(), total(length))
    tensor = of(RANK).to_sparse()
    dist.all_reduce(tensor)
    equal(tensor.to_dense(), total())


def check_collectives(layout, is_async):
    def call(function, *arguments, **options):
        work = function(*arguments, async_op=is_async, **options)
        assert not is_async or work.wait()

    def mine(length=6):
        return layout(of(RANK, length))

    def room(length=6):
        return layout(torch.full((length, 2), -1.0))

    everyones = [of(rank) for rank in RANKS]

    call(dist.all_reduce, tensor := mine())
    equal(tensor, total())
    call(dist.all_reduce_coalesced, tensors := [mine(1), mine(4)])
    equal(tensors, [total(1), total(4)])
    call(dist.broadcast, tensor := mine(), LAST)
    equal(tensor, of(LAST))
    call(dist.reduce, tensor := mine(), LAST)
    equal(tensor, total() if RANK == LAST else of(RANK))
    call(dist.barrier)

    call(dist.all_gather, tensors := [room() for _ in RANKS], mine())
    equal(tensors, everyones)
    call(dist.all_gather, tensors := [room(rank) for rank in RANKS], mine(RANK))
    equal(tensors, [of(rank, rank) for rank in RANKS])
    call(dist.all_gather_single, tensor := room(6 * SIZE), mine())
    equal(tensor, torch.cat(everyones))
    tensor = room(6 * SIZE)
    call(dist.all_gather_single, tensor, tensor.chunk(SIZE)[RANK].copy_(of(RANK)))
    equal(tensor, torch.cat(everyones))
    call(dist.all_gather_coalesced, lists := [[room(1), room(4)] for _ in RANKS], [mine(1), mine(4)])
    equal(lists, [[of(rank, 1), of(rank, 4)] for rank in RANKS])

    call(dist.gather, mine(), tensors := [room() for _ in RANKS] if RANK == LAST else None, LAST)
    equal(tensors, everyones if RANK == LAST else None)
    call(dist.scatter, tensor := room(), [*map(layout, everyones)] if RANK == LAST else None, LAST)
    equal(tensor, of(RANK))

    call(dist.reduce_scatter, tensor := room(RANK + 1), [mine(rank + 1) for rank in RANKS])
    equal(tensor, total(RANK + 1))
    call(dist.reduce_scatter_single, tensor := room(), source := mine(6 * SIZE))
    equal([tensor, source], [total(6 * SIZE).chunk(SIZE)[RANK], of(RANK, 6 * SIZE)])
    call(dist.reduce_scatter_single, tensor := source.chunk(SIZE)[RANK], source)
    equal(tensor, total(6 * SIZE).chunk(SIZE)[RANK])

    call(dist.all_to_all_single, tensor := room(6 * SIZE), mine(6 * SIZE))
    equal(tensor, torch.cat([of(rank, 6 * SIZE).chunk(SIZE)[RANK] for rank in RANKS]))
    # Rank r sends s + 2r rows to rank s.
    sent, received = [rank + 2 * RANK for rank in RANKS], [RANK + 2 * rank for rank in RANKS]
    outgoing, expected = [mine(rows) for rows in sent], [of(rank, received[rank]) for rank in RANKS]
    call(dist.all_to_all_single, tensor := room(sum(received)), layout(torch.cat(outgoing)), received, sent)
    equal(tensor, torch.cat(expected))
    call(dist.all_to_all, tensors := [room(rows) for rows in received], outgoing)
    equal(tensors, expected)


def check_messages(layout):
    # Too large for any buffer on the way, and every rank sends first.
    large, room = layout(of(RANK, 1 << 19)), layout(torch.empty(1 << 19, 2))
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, large, NEXT), dist.P2POp(dist.irecv, room, PREVIOUS)]
    ):
        work.wait()
    equal(room, of(PREVIOUS, 1 << 19))

    # A receive that is open holds up no collective, and tags are told apart.
    rooms = [layout(torch.empty(6, 2)) for _ in range(2)]
    works = [dist.irecv(room, PREVIOUS, tag=tag) for tag, room in enumerate(rooms)]
    assert not works[0].is_completed()
    dist.barrier()
    for tag in 1, 0:
        dist.send(layout(of(RANK) + tag), NEXT, tag=tag)
    assert all(work.wait() and work.is_completed() for work in works)
    equal(rooms, [of(PREVIOUS), of(PREVIOUS) + 1])

    if RANK == 0:
        for _ in RANKS[1:]:
            source = dist.recv(rooms[0], tag=7)
            equal(rooms[0], of(source))
    else:
        dist.send(of(RANK), 0, tag=7)


def check_order_and_futures():
    tensors = [of(RANK, length) for length in range(1, 40)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.all_reduce(of(RANK, 40))
    assert all(work.is_completed() for work in works)
    equal([work.get_future().wait()[0] for work in works], [total(length) for length in range(1, 40)])

    # As DDP's PowerSGD hook does.
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    equal(dist.all_reduce(of(RANK), async_op=True).get_future().then(again).wait(), total() * SIZE)

    tensor, turn = of(RANK), torch.zeros(1)
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert "within" in failure(work.wait, timedelta(milliseconds=1))
        dist.send(turn, 1)
        work.wait()
    else:
        assert RANK != 1 or dist.recv(turn, 0) == 0
        dist.all_reduce(tensor)
    equal(tensor, total())


def check_layers_above():
    dist.all_gather_object(objects := [None] * SIZE, {"rank": RANK})
    assert objects == [{"rank": rank} for rank in RANKS]
    world = dist.group.WORLD
    equal(functional.all_reduce(of(RANK), "sum", world) + 0, total())
    equal(functional.all_gather_tensor(of(RANK), 0, world) + 0, torch.cat([of(rank) for rank in RANKS]))
    equal(functional.reduce_scatter_tensor(of(RANK), "sum", 0, world) + 0, total().chunk(SIZE)[RANK])
    equal(functional.broadcast(of(RANK), LAST, world) + 0, of(LAST))
    received = functional.all_to_all_single(of(RANK), None, None, world) + 0
    equal(received, torch.cat([of(rank).chunk(SIZE)[RANK] for rank in RANKS]))

    ends = dist.new_group([0, LAST])
    if RANK in (0, LAST):
        dist.all_reduce(tensor := of(RANK), group=ends)
        equal(tensor, of(0) + of(LAST))
        assert dist.get_backend(ends) == "rankrun"
        dist.destroy_process_group(ends)


def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (rankrun.Error, RuntimeError) as error:
        return str(error)
    raise AssertionError(f"{function.__name__} did not fail")


def check_errors():
    assert "meta" in failure(dist.all_reduce, torch.ones(1, device="meta"))
    assert "cannot be combined" in failure(dist.all_reduce, torch.ones(1).to(torch.float8_e5m2))
    failure(dist.all_reduce, of(RANK), ReduceOp.BAND)
    failure(dist.all_gather_single, torch.empty(1), of(RANK))
    dist.barrier()

    sending, receiving = dist.isend(torch.ones(2), NEXT, tag=9), dist.irecv(torch.ones(1), PREVIOUS, tag=9)
    assert sending.wait() and "larger buffer" in failure(receiving.wait)
    assert receiving.is_completed() and not receiving.is_success() and sending.is_success()

    group, hasty = dist.new_group(), dist.AllreduceOptions()
    hasty.asyncOp, hasty.timeout = False, timedelta(milliseconds=1)
    assert RANK != 0 or "after 1ms" in failure(group.allreduce, [of(RANK)], hasty)
    dist.barrier()
    dist.destroy_process_group(group)

    def plainly(group):
        dist.all_reduce(of(RANK, RANK + 1), group=group)

    def waiting(group):
        dist.all_reduce(of(RANK, RANK + 1), group=group, async_op=True).wait()

    def by_future(group):
        dist.all_reduce(of(RANK, RANK + 1), group=group, async_op=True).get_future().wait()

    def in_backward(group):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        if RANK == 0:
            dist.barrier(group)
        model(of(RANK)).sum().backward()

    def unknown_op(group):
        dist.all_reduce(of(RANK), ReduceOp.SUM if RANK else dist._make_nccl_premul_sum(2.0), group)

    def unfit_list(group):
        inputs = [of(RANK, dtype=torch.int32 if rank == RANK == 0 else torch.float32) for rank in RANKS]
        group.alltoall([of(RANK) for _ in RANKS], inputs).wait()

    def failing_copy(group):
        inputs = [of(RANK).to_sparse() if RANK == 0 else of(RANK) for _ in RANKS]
        group.alltoall([of(RANK) for _ in RANKS], inputs).wait()

    def unequal_shares(group):
        outputs = [[torch.empty(rank + 1) for rank in RANKS]] if RANK == 0 else []
        group.gather(outputs, [torch.ones(2)], dist.GatherOptions()).wait()

    for wrong_on_rank_0 in unknown_op, unfit_list, failing_copy, unequal_shares:
        group = dist.new_group()
        message = failure(wrong_on_rank_0, group)
        assert RANK == 0 or "invalid" in message, message
        dist.barrier()
        dist.destroy_process_group(group)

    for disagree in plainly, waiting, by_future, in_backward:
        group = dist.new_group()
        assert "rank" in (message := failure(disagree, group)), message
        dist.barrier()
        dist.destroy_process_group(group)


check_reductions()
for layout, is_async in itertools.product([dense, strided, transposed], [False, True]):
    check_collectives(layout, is_async)
for layout in dense, strided:
    check_messages(layout)
check_order_and_futures()
check_layers_above()
check_errors()
dist.destroy_process_group()
print("methods ok")
