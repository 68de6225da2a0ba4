"""The chain keeps its order, and a bug in an interceptor is neither the user's error nor a pass."""

import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import harness
from harness.intercept import chain, tap, warm
from harness.intercept.signatures import OPS
from tests.support.programs import ones, total


class Noting(chain.Interceptor):
    def __init__(self, order, notes):
        self.order, self.notes = order, notes

    def call(self, use, arguments):
        self.notes.append(f"before {self.order.name}")
        return lambda result: self.notes.append(f"after {self.order.name}")


@pytest.mark.world_size(1)
def test_the_order_is_the_declared_one_whoever_came_first():
    notes = []
    for order in chain.Order.REWRITE, chain.Order.OBSERVE:
        tap.add(Noting(order, notes))
    total()
    assert notes == ["before OBSERVE", "before REWRITE", "after REWRITE", "after OBSERVE"]


class BreaksBefore(chain.Interceptor):
    def call(self, use, arguments):
        raise KeyError("our bug")


class BreaksAfter(chain.Interceptor):
    def call(self, use, arguments):
        return lambda result: {}["our bug"]


@pytest.mark.parametrize("broken", [BreaksBefore, BreaksAfter])
def test_a_bug_spares_the_collective_and_fails_the_run(ranks, broken):
    def program():
        tap.add(broken())
        chain.on_broken[:], told = [], list(chain.on_broken)  # hold the news, to see the call through
        dist.all_reduce(value := ones())
        assert value.item() == 2 and not any(type(each) is broken for each in chain.interceptors)
        chain.on_broken[:] = told
        tap.add(broken())
        total()

    with pytest.raises(harness.RunError, match=rf"(?s)harness's {broken.__name__} failed on rank.*our bug"):
        ranks.run(program)


def test_a_bug_in_expect_warm_groups_is_no_pass(ranks):
    def program():
        chain.on_broken.clear()  # as in a job that we did not launch
        warm._FirstUses.call = BreaksBefore.call
        with harness.expect_warm_groups():
            total()

    with pytest.raises(harness.RunError, match="checked nothing"):
        ranks.run(program)


@pytest.mark.world_size(1)
def test_the_error_of_a_signal_handler_is_the_programs_own():
    class Slow(chain.Interceptor):
        def call(self, use, arguments):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(60)

    def alarm(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, alarm)
    tap.add(Slow())
    with pytest.raises(TimeoutError):
        total()


def test_the_average_shim_taps_only_the_reductions():
    program = """
import torch, torch.distributed as dist
from harness.intercept import average, tap
wait, make = dist.Work.wait, dist.distributed_c10d._new_process_group_helper
tap.add(average.AverageBySumming())
has_kernel = lambda op: torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{op}", "BackendSelect")
print(has_kernel("allreduce_"), has_kernel("broadcast_"), dist.Work.wait is wait,
      dist.distributed_c10d._new_process_group_helper is make)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True False True True\n"


def test_the_tap_knows_every_op_of_c10d():
    names = {op.split("::")[1] for op in torch._C._dispatch_get_all_op_names() if op.startswith("c10d::")}
    assert "allreduce_" in names and names - set(OPS) - {"check_for_nan"} == set()  # which is local
