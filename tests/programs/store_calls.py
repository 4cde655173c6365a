"""Makes every call of a TCPStore's client, with no process group, and prints the answers."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist


def connect():
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), world_size=1)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except dist.DistError as error:
        return type(error).__name__


store, other, brief = connect(), connect(), timedelta(milliseconds=50)
keys = store.num_keys()
store.set("a", "1")
store.append("a", "2")
store.append("b", "x" * (5 << 20))
store.multi_set(["c", "d"], ["3", ""])
print(
    store.add("a", -20), store.add("n", 1 << 40), store.multi_get(["a", "c", "d", "n"]), len(store.get("b"))
)
print(
    [
        store.compare_set(*swap)
        for swap in [("e", "no", "1"), ("e", "", "2"), ("e", "1", "3"), ("e", "2", "4")]
    ]
)
print(store.check(["a", "b"]), store.check(["a", "z"]), store.delete_key("b"), store.delete_key("b"))
print(store.num_keys() - keys, sorted(key for key in store.list_keys() if len(key) == 1))
print(outcome(store.wait, ["a", "z"], brief), outcome(store.queue_pop, "q", False), store.queue_len("q"))
print(outcome(store.barrier, "alone", 2, brief))
with ThreadPoolExecutor() as pool:
    waiting = pool.submit(lambda: (other.wait(["x", "y"]), other.queue_pop("q"), other.barrier("both", 2)))
    store.multi_set(["x", "y"], ["", ""])
    store.queue_push("q", "first")
    store.queue_push("q", "second")
    store.barrier("both", 2)
    print(
        waiting.result(), store.queue_len("q"), store.check(["q"]), store.queue_pop("q"), store.check(["q"])
    )
