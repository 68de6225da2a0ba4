"""Messages over a socket pair. No other process can connect to one, so pickle is safe here."""

import pickle
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("!Q")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.RLock()
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for one message, and read no further: descriptors may follow it."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def drain(self) -> list[Any]:
        """The whole messages that have come, without waiting. Raises EOFError after the last."""
        try:
            data = self.socket.recv(1 << 20, socket.MSG_DONTWAIT)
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
