"""Why messages are framed here, and not by `multiprocessing.connection`."""

import os
import socket
from multiprocessing.connection import Pipe

import pytest

from harness.runtime.local.wire import Channel


def test_the_librarys_framing_cannot_wait_out_half_a_message():
    """A rank that is stopped in the middle of a send would freeze the supervisor, or garble the rest."""
    near, far = Pipe()
    far.send("a message")
    whole = os.read(near.fileno(), 1000)
    os.write(far.fileno(), whole[:-3])
    assert near.poll()
    os.set_blocking(near.fileno(), False)
    with pytest.raises(BlockingIOError):
        near.recv()


def test_ours_keeps_half_a_message_until_the_rest_comes():
    near, far = socket.socketpair()
    with near, far:
        Channel(far).send("a message")
        whole, channel = near.recv(1000), Channel(near)
        far.send(whole[:-3])
        assert channel.drain() == []
        far.send(whole[-3:])
        assert channel.drain() == ["a message"]
