"""Says to a job's own sockets what its daemons and ranks never would, and prints what comes of it.

An ADDRESS is a port on loopback, or the name of an abstract Unix socket.
"""

import contextlib
import resource
import signal
import socket
import struct
import sys


def connect(address):
    if address.isdigit():
        return socket.create_connection(("127.0.0.1", int(address)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + address)
    return connection


def answer(address, message):
    """Returns all that comes back until the other end closes."""
    received = b""
    with connect(address) as connection:
        try:
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
            while piece := connection.recv(65536):
                received += piece
        except OSError:
            pass
    return received


def junk(address):
    """Noise, and lengths that no buffer should be made for."""
    huge = struct.pack("=iIII", -1, 0xFFFFFFFF, 0xFFFFFFF0, 0)
    for message in (b"", b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 64, bytes(64), huge + bytes(100 << 20)):
        answer(address, message)
    print("done")


def ask(address, message):
    """Prints how many bytes answer a message that is given in hex."""
    print(len(answer(address, bytes.fromhex(message))))


def loiter(address, count):
    """Holds connections open, each with the start of a message."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    held = [connect(address) for _ in range(int(count))]
    for connection in held:
        with contextlib.suppress(OSError):
            connection.send(b"\xff")
    print("loitering", flush=True)
    signal.pause()


def pmix(port, namespace, uid):
    """Introduces itself as rank 0, and claims to be `uid`."""
    credential = struct.pack(">I", 8) + struct.pack("=II", int(uid), int(uid))
    body = b"native\0" + credential + b"\0" + namespace.encode() + b"\0" + bytes(4) + b"4.2.2\0v3\0\1hash\0"
    with connect(port) as connection:
        try:
            connection.sendall(struct.pack("=iIII", -1, 0xFFFFFFFF, len(body), 0) + body)
            status = connection.recv(4, socket.MSG_WAITALL)
        except OSError:
            status = b""
    print("admitted" if status == bytes(4) else "refused")


def record(port):
    """Prints, in hex, each TCP payload that reaches `port` on the test bed's eth0."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        wire.bind(("eth0", 0x0800))
        print("recording", flush=True)
        while packet := wire.recv(1 << 17):
            segment = packet[(packet[0] & 15) * 4 :]
            is_wanted = packet[9] == socket.IPPROTO_TCP and segment[2:4] == struct.pack(">H", int(port))
            if is_wanted and (payload := segment[(segment[12] >> 4) * 4 :]):
                print(payload.hex(), flush=True)


if __name__ == "__main__":
    {action.__name__: action for action in (junk, ask, loiter, pmix, record)}[sys.argv[1]](*sys.argv[2:])
