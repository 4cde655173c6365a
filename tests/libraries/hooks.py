"""Hooks from Python. hooks.c does the same, and says how."""

import functools
import os
import sys
import time

import rankrun


def before(name):
    print("before", name)
    if name == "bottom" and os.path.exists("refuse"):
        raise RuntimeError("the database is busy")


def after(name, sequel):
    print("after", name, sequel.kind + (sequel.environment["WORD"] if sequel.host else ""))


job = rankrun.Job.current()
state = (job.restored_from / "state").read_text() if job.restored_from else "fresh"
job.allow_snapshots(False)
with job.stall():
    job.on_save(lambda directory: (directory / "state").write_text("saved"))
    ids = [
        job.add_hooks(functools.partial(before, name), functools.partial(after, name))
        for name in ("bottom", "removed", "top")
    ]
    assert job.remove_hooks(ids[1])
job.allow_snapshots(True)

job.request_snapshot()
while (sequel := job.safe_point()) is None:
    pass
assert sequel.kind == "continued"
if is_on_thread := os.path.exists("thread"):
    job.run_hooks_on_thread()
print("up", state)
sys.stdout.flush()
while not os.path.exists("end"):
    if not is_on_thread:
        job.safe_point()
    time.sleep(0.001)
