"""Facts, values, messages and losses from Python. job.c does the same, and says how."""

import os
import pickle
import queue
import sys

import rankrun
from checks import interrupted, raises

job = rankrun.Job.current()
RANK, NEXT, PREVIOUS = job.rank, (job.rank + 1) % 3, (job.rank + 2) % 3


def check_facts_and_values():
    assert job is rankrun.Job.current() and job.is_launched and job.size == 3
    assert (job.id, job.hosts) == (os.environ["RANKRUN_JOB"], [job.host_of(NEXT)])
    assert (job.restarts, job.checkpoint_mode, job.restored_from, job.safe_point()) == (0, None, None, None)
    with raises(rankrun.InvalidError, "callable"):
        job.on_save("save")
    job.put("name", b"%d" % RANK)
    assert job.get(NEXT, "name") == b"%d" % NEXT
    if RANK != 1:
        job.fence([0, 2], collect=False)
    job.fence()
    assert (job.try_get(PREVIOUS, "name"), job.try_get(PREVIOUS, "colour")) == (b"%d" % PREVIOUS, None)
    rankrun.Context(RANK, 3, rankrun.Store("rankrun:"), timeout=120).allreduce(ones := bytearray([1]))
    assert ones[0] == 3


def check_messages():
    receiver = job.listen(1, source=PREVIOUS)
    job.send(NEXT, 1, b"one")
    job.send(NEXT, 1, [b"head", bytearray(b"body")])
    (sending := job.start_send(NEXT, 1, memoryview(b"later"))).wait()
    messages = [receiver.wait() for _ in range(3)]
    assert [(it.source, it.tag, it.data) for it in messages] == [
        (PREVIOUS, 1, data) for data in (b"one", b"headbody", b"later")
    ]
    assert sending.test() and receiver.test() is None
    receiver.cancel()
    with raises(rankrun.CancelledError):
        receiver.wait()
    with raises(TimeoutError, "tag 9"):
        job.recv(9, timeout=0.001)
    with interrupted():
        job.recv(9)

    if RANK == 0:
        job.broadcast(2, b"all")
    else:
        assert job.start_recv(2).wait().data == b"all"
    assert job.ping(NEXT) > 0
    tool, rank = rankrun.Job.attach(job.uri())
    tool.send(rank, 3, b"tool")
    assert job.recv(3).source == tool.rank >= 2**31


def check_typed_values():
    deep = "end"
    for _ in range(64):
        deep = [deep]
    for value in None, True, -(2**63), 2**64 - 1, 0.1, "näme", b"\xff", {"a": [1, {}], (1, 2): None}, deep:
        job.send_value(RANK, 5, value)
        assert repr(job.recv(5).value) == repr(value)
    for value, words in (2**64, "64 bits"), ({1}, "set"), ([deep], "nested"):
        with raises(rankrun.InvalidError, words):
            job.send_value(RANK, 5, value)
    for data in b"", pickle.dumps(print), b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x80\x00":
        job.send(RANK, 5, data)
        with raises(rankrun.InvalidError, "does not hold a value"):
            print(job.recv(5).value)


def check_losses():
    heard = queue.Queue()
    failing = job.on_loss(lambda _: 1 / 0)
    sys.unraisablehook = heard.put
    job.on_loss(heard.put)
    job.fence()
    if RANK == 2:
        job.recv(4, source=0), job.recv(4, source=1)
        sys.exit(3)
    job.send(2, 4, b"")
    with raises(rankrun.LostError, "rank 2") as caught:
        job.recv(4, source=2)
    assert caught[0].ranks == (2,) and heard.get().exc_type is ZeroDivisionError
    for loss in heard.get(), *job.losses:
        assert (loss.ranks, loss.is_host) == ([2], False) and loss.host in str(loss)
    assert job.remove_handler(failing) and not job.remove_handler(failing)


check_facts_and_values()
check_messages()
check_typed_values()
check_losses()
print("job ok")
