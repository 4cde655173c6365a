"""file_operations.py SEED STEPS: random operations on the files below ./tree, the same for the same seed.

Each rank works in a directory of its own while the others do, and in turn in one that all share. What it does
next depends on what it finds, so any file that is not as it left it changes the outcome. Rank 0 takes no step
beyond the number in ./limit. With STEPS 0, the files that exist before the job are made.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import random
import socket
import stat
import sys
import time
from pathlib import Path

SEED, STEPS = int(sys.argv[1]), int(sys.argv[2])
RANK, SIZE = int(os.environ["RANKRUN_RANK"]), int(os.environ["RANKRUN_SIZE"])
RENAME_EXCHANGE, AT_FDCWD = 2, -100
OPEN_MODES = [
    os.O_WRONLY,
    os.O_WRONLY | os.O_TRUNC,
    os.O_WRONLY | os.O_APPEND,
    os.O_RDWR,
    os.O_RDWR | os.O_TRUNC,
    os.O_RDWR | os.O_APPEND,
]
libc = ctypes.CDLL(None, use_errno=True)
seen = hashlib.sha256()


def steady(question):
    """Asks until two answers agree. A file that comes back as a copy has another inode after a restart."""

    def ask(*arguments):
        answer = question(*arguments)
        while (again := question(*arguments)) != answer:
            answer = again
        return answer

    return ask


class Area:
    """A directory, with the files in it that this rank holds."""

    def __init__(self, root, name):
        self.root, self.random = root, random.Random(f"{SEED} {name}")
        self.open, self.maps = [], []

    def paths(self, test):
        return [path for path in sorted(self.root.rglob("*")) if test(path.lstat().st_mode)]

    def pick(self, test=lambda mode: True):
        return self.random.choice(self.paths(test) or [self.root / "nothing"])

    def fresh(self):
        return self.random.choice([self.root, *self.paths(stat.S_ISDIR)]) / self.random.choice("abcdefgh")

    def data(self):
        return self.random.randbytes(self.random.choice([1, 10, 100, 5000, 70000]))

    @steady
    def names(self, path):
        """How many it has here. The kernel's count includes one that the journal may hold."""
        return [other.lstat().st_ino for other in self.root.rglob("*")].count(path.lstat().st_ino)

    def describe(self):
        def facts(path):
            found = path.lstat()
            held = hashlib.sha256(path.read_bytes()).hexdigest()[:8] if stat.S_ISREG(found.st_mode) else ""
            return f"{path} {found.st_mode:o} {held and self.names(path)} {held and found.st_size} {held}"

        return {facts(path) for path in self.root.rglob("*")}

    @steady
    def is_pinned(self, path):
        """A snapshot cannot hold an open file that has lost one name and kept another."""
        held = {os.fstat(file).st_ino for file in [*self.open, *(file for file, _ in self.maps)]}
        return os.path.lexists(path) and path.lstat().st_ino in held and self.names(path) > 1

    def use(self, file):
        offset, data = self.random.randrange(os.fstat(file).st_size + 100), self.data()
        match self.random.randrange(10):
            case 0 | 1:
                os.write(file, data)
            case 2:
                os.writev(file, [data, b"and more"])
            case 3:
                os.pwrite(file, data, offset)
            case 4:
                os.lseek(file, offset, os.SEEK_SET)
            case 5:
                os.lseek(file, -min(offset, 50), self.random.choice([os.SEEK_CUR, os.SEEK_END]))
                os.write(file, data)
            case 6:
                os.ftruncate(file, offset)
            case 7:
                os.posix_fallocate(file, offset, len(data))
            case 8:
                with open(self.pick(stat.S_ISREG), "rb") as source:
                    os.copy_file_range(source.fileno(), file, len(data))
            case 9:
                # To a number of the kernel's choice, and then to that of an input.
                with open(os.dup(file), "wb", 0) as copy, open(os.devnull, "rb") as low:
                    os.write(os.dup2(copy.fileno(), low.fileno()), data)

    def act(self):
        match self.random.randrange(22):
            case 0 | 1 | 2 | 3:
                path = self.random.choice([self.fresh(), self.pick(stat.S_ISREG)])
                self.open.append(os.open(path, self.random.choice(OPEN_MODES) | os.O_CREAT, 0o644))
                self.use(self.open[-1])
            case 4 | 5 | 6 | 7 if self.open:
                self.use(self.random.choice(self.open))
            case 8:
                path = self.pick(stat.S_ISREG)
                with open(path, "r+b") as file:
                    self.maps.append((os.dup(file.fileno()), None))
                    self.maps[-1] = (self.maps[-1][0], mmap.mmap(file.fileno(), 0))
            case 9 | 10 if self.maps:
                file, memory = self.random.choice(self.maps)
                if memory is not None and (size := min(len(memory), os.fstat(file).st_size)):
                    offset = self.random.randrange(size)
                    memory[offset] = (memory[offset] + 1) % 256
            case 11 if not self.is_pinned(path := self.pick()):
                (path.rmdir if stat.S_ISDIR(path.lstat().st_mode) else path.unlink)()
            case 12 | 13 if not self.is_pinned(target := self.random.choice([self.fresh(), self.pick()])):
                os.rename(self.pick(), target)
            case 14:
                one, other = bytes(self.pick()), bytes(self.pick())
                libc.renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE)
            case 15:
                self.fresh().mkdir()
            case 16:
                os.link(self.pick(stat.S_ISREG), self.fresh())
            case 17:
                self.fresh().symlink_to(self.random.choice("abcdefgh"))
            case 18:
                path = self.pick(lambda mode: not stat.S_ISLNK(mode))
                path.chmod(self.random.choice([0o700, 0o755] if path.is_dir() else [0o600, 0o640, 0o444]))
            case 19:
                os.truncate(self.pick(stat.S_ISREG), self.random.randrange(9000))
            case 20:
                seen.update(self.pick(stat.S_ISREG).read_bytes())
            case 21 if not self.is_pinned(target := self.pick(stat.S_ISREG)):
                (self.root / "draft").write_bytes(self.data())
                os.replace(self.root / "draft", target)

    def work(self, actions, most_held):
        for _ in range(actions):
            try:
                self.act()
            except (OSError, ValueError) as error:
                seen.update(f"{getattr(error, 'errno', 0)}".encode())
        while len(self.open) > most_held:
            os.close(self.open.pop(self.random.randrange(len(self.open))))
        while len(self.maps) > most_held // 2:
            file, memory = self.maps.pop(0)
            os.close(file)
            if memory is not None:
                memory.close()


def connect():
    """Rank 0's connections to the others, or another's to rank 0."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if RANK == 0:
        with socket.create_server(("", address[1]), reuse_port=True) as server:
            peers = [server.accept()[0] for _ in range(SIZE - 1)]
        return sorted(peers, key=lambda peer: peer.recv(1))
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            peer = socket.create_connection(address)
            peer.send(bytes([RANK]))
            return [peer]
        time.sleep(0.01)


def main():
    own, shared = Path(f"tree/rank-{RANK}"), Path("tree/shared")
    if STEPS == 0:
        for root in [own, shared][: 1 + (RANK == 0)]:
            root.mkdir(parents=True)
            Area(root, f"before {root}").work(60, 0)
        return
    own, shared, peers = Area(own, RANK), Area(shared, f"shared {RANK}"), connect()
    log = os.open("tree/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    grid = os.open("tree/grid", os.O_RDWR | os.O_CREAT, 0o644)
    as_left = own.describe()
    for step in range(STEPS):
        while RANK == 0 and int(Path("limit").read_text()) <= step:
            time.sleep(0.005)
        if RANK != 0 and not peers[0].recv(1):
            sys.exit("rank 0 is gone")
        shared.work(3, 0)
        os.write(log, f"{step} {RANK}\n".encode())
        os.pwrite(grid, hashlib.sha256(os.pread(grid, 32, step % 7 * 9)).digest(), step % 5 * 11)
        for peer in peers:
            peer.send(b".")
            if RANK == 0 and not peer.recv(1):
                sys.exit("a rank is gone")
        # The outcome would show this too, but not where it began.
        if (found := own.describe()) != as_left:
            sys.exit(f"before step {step}, {sorted(as_left - found)} have become {sorted(found - as_left)}")
        own.work(4, 4)
        as_left = own.describe()
        if RANK == 0:
            print(f"step {step}", flush=True)
    Path(f"tree/seen-{RANK}").write_text(seen.hexdigest())


main()
