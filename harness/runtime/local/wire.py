"""Messages over a socket that no other user can connect to, so pickle is safe here.

`multiprocessing.connection` frames messages too, but its reader blocks on one that is half sent, as a
stopped rank leaves it.
"""

import contextlib
import os
import pickle
import select
import socket
import struct
import threading
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

from harness._util import clock, timing
from harness.hangs.records import Span

_BATCH = 1024
_RECORDS = (tuple, Span)  # an Occurrence is the only plain tuple
_LENGTH = struct.Struct("!Q")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.RLock()
        self._received = bytearray()
        self._held = array("i")  # descriptors that came with messages, kept open until `close`

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(data)) + data
        with self._sending:
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(data[sent:])

    def send_if_room(self, message: object) -> None:
        """A stopped process reads nothing, and one that has died is reported another way."""
        with contextlib.suppress(OSError, ValueError):
            writable = select.poll()
            writable.register(self.socket, select.POLLOUT)
            if writable.poll(0):
                self.send(message)

    def close(self) -> None:
        self.socket.close()
        while self._held:
            os.close(self._held.pop())

    def receive(self) -> Any:
        """Wait for one message, and read no further: descriptors may follow it."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def drain(self) -> list[Any]:
        """The whole messages that have come, without waiting. Raises EOFError after the last."""
        try:
            data, attached, _, _ = self.socket.recvmsg(1 << 20, 1 << 11, socket.MSG_DONTWAIT)
            for _, _, descriptors in attached:
                self._held.frombytes(descriptors)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._received += data
        messages, start = [], 0
        while (body := start + _LENGTH.size) <= len(self._received):
            end = body + _LENGTH.unpack_from(self._received, start)[0]
            if end > len(self._received):
                break
            messages.append(pickle.loads(self._received[body:end]))
            start = end
        del self._received[:start]
        return messages

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data


class Outbox:
    """Sends the watch's records in batches, which costs a collective far less than a message each.

    Any other message takes the waiting records with it, so the order is kept.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: deque[object] = deque()
        self._flushing = threading.RLock()
        self._newest: object = None
        self._flushed_at = clock.monotonic()

    def send(self, message: object) -> None:
        self._waiting.append(message)
        if type(message) not in _RECORDS or len(self._waiting) >= _BATCH:
            self.flush()

    def flush_if_due(self) -> None:
        """Call this often. It waits for a pause in the calls, since waking the supervisor slows the ranks."""
        with self._flushing:
            earlier, self._newest = self._newest, self._waiting[-1] if self._waiting else None
            if earlier is self._newest or clock.monotonic() - self._flushed_at > timing.OLDEST_RECORD:
                self.flush()

    def flush(self) -> None:
        with self._flushing:
            self._flushed_at = clock.monotonic()
            if batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                self._channel.send(batch)
