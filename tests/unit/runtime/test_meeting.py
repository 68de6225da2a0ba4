"""Ranks of a restarted job do not take an earlier attempt's keys for their own."""

from concurrent.futures import ThreadPoolExecutor
from time import sleep

import torch.distributed as dist

from harness.runtime.torchrun.meeting import meet


def test_each_attempt_has_a_name_of_its_own_whoever_comes_first():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def attempt(late):
        def come(rank):
            sleep(0.1 * (rank == late))
            return meet(dist.TCPStore("127.0.0.1", server.port), rank, 3, 30)

        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(come, range(3)))
        return name

    assert len({attempt(late) for late in (0, 0, 1, 2)}) == 4
