"""Stores and contexts from Python, on 2 or more ranks. Each rank prints `context ok`."""

import array
import ctypes
import gc
import mmap
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import rankrun
from checks import interrupted, raises
from numpy.testing import assert_array_equal as equal

context = rankrun.Context.from_env(timeout=120)
RANK, SIZE = context.rank, context.size
RANKS, LAST = range(SIZE), SIZE - 1
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def of(rank, length=6, dtype="f8"):
    return ((np.arange(length) * (rank + 2) + rank) % 5).astype(dtype)


def total(length=6, dtype="f8"):
    return np.sum([of(rank, length, dtype) for rank in RANKS], axis=0, dtype=dtype)


def check_stores():
    store = rankrun.Store("file://./meet")
    store.set(f"name/{RANK}", memoryview(b"rank %d" % RANK))
    assert store.prefixed("name").wait(str(NEXT)) == b"rank %d" % NEXT
    with raises(TimeoutError, "never"):
        store.wait("never", timeout=0.001)
    with raises(rankrun.InvalidError, "not a timeout"):
        store.wait("never", timeout=-1)
    with raises(rankrun.StoreError, "/dev/null"):
        rankrun.Store("file:///dev/null/store")
    apart = rankrun.Context(RANK, SIZE, store=store, timeout=None, memory_domain=RANK, base=3, lazy=True)
    assert (apart.hosts, apart.is_local(NEXT), apart.base, apart.timeout) == (SIZE, False, 3, None)
    apart.barrier()

    class Broken:
        def set(self, *_):
            raise KeyError("on purpose")

        get = wait = set

    with raises(rankrun.StoreError, "on purpose") as caught:
        rankrun.Context(0, 2, Broken())
    assert isinstance(caught[0].__cause__, KeyError)


def check_buffers():
    for dtype in ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?"]:
        context.allreduce(data := of(RANK, dtype=dtype).reshape(2, 3))
        assert data.tobytes() == total(dtype=dtype).tobytes(), dtype
    mapped = mmap.mmap(-1, 1)
    mapped[0] = 1
    unaligned = np.frombuffer(bytearray(9), "f8", offset=1)
    unaligned[0] = 1
    for ones in bytearray([1]), array.array("l", [1]), (ctypes.c_double * 1)(1), mapped, unaligned:
        context.allreduce(ones)
        assert ones[0] == SIZE, ones
    context.allreduce(scalar := np.array(1.0))
    context.allreduce(np.empty(0))
    assert scalar == SIZE

    records = np.array([(RANK, 0.5)] * RANK, [("Odd", "i2"), ("x", ">f8")])
    context.allgather(records, everyones := np.empty(sum(RANKS), records.dtype), list(RANKS))
    assert everyones.tolist() == [(rank, 0.5) for rank in RANKS for _ in range(rank)]

    for wrong, words in [
        (b"ab", "read-only"),
        (of(0)[::2], "contiguous"),
        ([1.0], "not a buffer"),
        (np.array([None]), "objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), "objects"),
        (np.zeros(1, ">f4"), "byte order"),
    ]:
        with raises(rankrun.InvalidError, words):
            context.allreduce(wrong)
    with raises(ValueError, "no max"):
        context.allreduce(np.zeros(1, "c8"), "max")
    with raises(ValueError, "product"):
        context.allreduce(of(0), op="mean")


def check_collectives():
    everyones = np.array([of(rank) for rank in RANKS])
    context.allreduce(data := of(RANK), op="max", algorithm="ring")
    equal(data, everyones.max(axis=0))

    def keep_right(left, right):
        np.asarray(left)[:] = right

    context.allreduce(data := of(RANK, 100_000), keep_right)
    equal(data, of(LAST, 100_000))
    context.reduce(data := of(RANK), root=LAST)
    equal(data, total() if RANK == LAST else of(RANK))
    context.broadcast(data := b"abc" if RANK == LAST else bytearray(3), LAST)
    assert data == b"abc"

    context.reduce_scatter(of(RANK, 2 * SIZE), share := np.empty(2))
    equal(share, total(2 * SIZE)[2 * RANK :][:2])
    context.reduce_scatter(of(RANK, sum(RANKS), "c8"), share := np.empty(RANK, "c8"), counts=list(RANKS))
    equal(share, total(sum(RANKS))[sum(range(RANK)) :][:RANK])
    rows = np.empty((SIZE, 6))
    rows[RANK] = of(RANK)
    context.allgather(rows[RANK], rows)
    equal(rows, everyones)
    context.gather(of(RANK), rows := np.empty((SIZE, 6)) if RANK == LAST else None, LAST)
    equal(rows, everyones if RANK == LAST else None)
    context.scatter(rows, row := np.empty(6), LAST)
    equal(row, of(RANK))
    context.alltoall(data := of(RANK, SIZE), data)
    equal(data, [of(rank, SIZE)[RANK] for rank in RANKS])
    context.alltoall(
        np.full(sum(RANKS), RANK), data := np.empty(RANK * SIZE, int), list(RANKS), [RANK] * SIZE
    )
    equal(data, np.repeat(RANKS, RANK))

    half = context.split(color=RANK % 2, key=-RANK)
    assert (half.rank, half.size) == ((LAST - RANK) // 2, len(RANKS[RANK % 2 :: 2]))
    assert context.split(None) is None


def check_background_and_messages():
    first, second = of(RANK), of(RANK)
    requests = [
        context.start_allreduce(first),
        context.start(lambda context: context.broadcast(second, LAST) or "done"),
        context.start(lambda _: 1 / 0),
    ]
    with raises(ZeroDivisionError):
        requests[2].wait()
    assert requests[0].test() and [request.wait(0) for request in requests[:2]] == [None, "done"]
    equal([first, second], [total(), of(LAST)])

    transfer = context.start_recv(room := bytearray(8), [PREVIOUS], tag=1)
    with raises(BufferError):
        room.clear()
    with raises(rankrun.TimeoutError) as caught:
        transfer.wait(0)
    assert caught[0].ranks == (PREVIOUS,) and not transfer.test()
    context.barrier()
    context.send(b"hello", NEXT, tag=1)
    assert transfer.wait() == (PREVIOUS, 5) and room.startswith(b"hello")
    transfer = context.start_send(of(RANK, 1 << 20), NEXT)
    data = np.empty(1 << 20)
    assert context.recv(data) == (PREVIOUS, 8 << 20) and transfer.wait()
    equal(data, of(PREVIOUS, 1 << 20))
    (transfer := context.start_recv(room)).cancel()
    with raises(rankrun.CancelledError):
        transfer.wait()


def check_calls_that_read_what_a_request_writes():
    def later(data, value):
        """Unless the next call waits for this, it copies its own share first."""

        def work(context):
            context.barrier()
            data[:] = value

        return context.start(work)

    later(mine := np.zeros(1), RANK + 1)
    context.allgather(mine, everyones := np.empty(SIZE))
    equal(everyones, np.arange(SIZE) + 1)
    later(overlapping := np.zeros(SIZE), RANK + 1)
    context.alltoall(overlapping, overlapping)
    equal(overlapping, everyones)


def check_operations_that_come_back_to_the_package():
    gc.disable()
    cycle = [context.duplicate(), context.start_recv(bytearray(1), tag=8)]
    cycle.append(cycle)
    del cycle

    def collect_garbage(*_):
        gc.collect()
        for call in context.abort, context.barrier, lambda: context.send(b"", NEXT):
            with raises(rankrun.InvalidError, "custom operation"):
                call()

    context.allreduce(of(RANK), collect_garbage)
    gc.enable()


def check_forks():
    transfer, request = context.start_recv(bytearray(1), tag=7), context.start(lambda _: None)
    request.wait()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        try:
            calls = [context.barrier, lambda: context.send(b"", NEXT), lambda: context.start_allreduce(of(0))]
            for call in [*calls, transfer.wait, request.wait]:
                with raises(rankrun.InvalidError, "forked"):
                    call()
            context.abort()
            transfer.cancel()
            rankrun.Context(0, 1, rankrun.Store("memory:")).barrier()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    context.allreduce(data := of(RANK))
    equal(data, total())


def check_a_store_that_parent_and_child_use_at_once():
    _, _, store = rankrun.Store.from_env()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    status = 1
    try:
        key = str(os.getpid())
        store.set(key, key.encode())
        assert all(store.get(key) == key.encode() for _ in range(100))
        status = 0
    finally:
        if child == 0:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    context.barrier()


def check_threads():
    """These ranks would wait for ever if one of them kept the GIL."""
    store = rankrun.Store("memory:")

    def rank(number):
        rankrun.Context(number, 3, store, timeout=120).allreduce(data := np.ones(1))
        return data[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [3, 3, 3]


def check_failures():
    with raises(rankrun.MismatchError, "disagree"):
        context.duplicate().allreduce(of(RANK, RANK + 1))
    with raises(rankrun.MismatchError if RANK else rankrun.InvalidError):
        context.duplicate().allreduce(of(RANK) if RANK else None)
    one, ones = np.ones(1), np.ones(SIZE)
    for call, right, wrong in [
        (lambda other, root: other.broadcast(one, root), 0, -1),
        (lambda other, root: other.reduce(one, root), 0, "0"),
        (lambda other, root: other.gather(one, ones, root), 0, 0.5),
        (lambda other, root: other.scatter(ones, one, root), 0, 1 << 70),
        (lambda other, counts: other.allgather(one, ones, counts), [1] * SIZE, [-1] * SIZE),
        (lambda other, counts: other.reduce_scatter(ones, one, counts=counts), None, 1),
        (lambda other, counts: other.alltoall(ones, ones, counts, counts), [1] * SIZE, "1"),
        (lambda other, algorithm: other.allreduce(one, algorithm=algorithm), "ring", 2),
        (lambda other, color: other.split(color), 0, "red"),
    ]:
        other = context.duplicate()
        with raises(rankrun.MismatchError, "invalid") if RANK else raises((TypeError, OverflowError)):
            call(other, right if RANK else wrong)
    with raises(rankrun.Error) as caught:
        context.duplicate().allreduce(of(RANK), lambda *_: 1 / 0)
    context.allreduce(causes := np.array([isinstance(caught[0].__cause__, ZeroDivisionError)]))
    assert causes[0]
    other = context.duplicate()
    context.barrier()
    if RANK == LAST:
        threading.Thread(target=other.abort).start()
    with raises(rankrun.AbortedError) as caught:
        other.recv(bytearray(1))
    assert caught[0].ranks == (LAST,)


def check_interrupts():
    store, patient = rankrun.Store("memory:"), context.with_timeout(None)
    with interrupted():
        store.wait("never")
    with interrupted():
        rankrun.Context(0, 2, store, timeout=None)
    with interrupted():
        patient.recv(bytearray(1), tag=9)
    other = patient.duplicate()
    context.barrier()
    if RANK == 0:
        with interrupted():
            other.barrier()
    context.barrier()


check_stores()
check_buffers()
check_collectives()
check_background_and_messages()
check_calls_that_read_what_a_request_writes()
check_operations_that_come_back_to_the_package()
check_forks()
check_a_store_that_parent_and_child_use_at_once()
check_threads()
check_failures()
check_interrupts()
assert "torch" not in sys.modules
print("context ok")
