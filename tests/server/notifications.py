"""Stands where systemd would: a socket that keeps what a daemon reports."""

import socket
import threading
import uuid
from contextlib import contextmanager
from queue import SimpleQueue


@contextmanager
def notify_socket(path=None):
    """Yields a value for NOTIFY_SOCKET, and a queue that gets each message as a dict."""
    address, messages = str(path or f"@qi-{uuid.uuid4()}"), SimpleQueue()

    def read():
        while data := receiver.recv(4096):
            messages.put(dict(line.split("=", 1) for line in data.decode().split("\n")))

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(address if path else "\0" + address[1:])
        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield address, messages
        finally:
            receiver.sendto(b"", receiver.getsockname())
            reader.join()
