"""The launcher whose ranks are already there. Every rank makes the same calls of it."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from harness._util.errors import RunError, WrongHardware
from harness._util.wording import name_ranks
from harness.mesh.build import device
from harness.runtime.backends import choice
from harness.runtime.caller import Caller
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.torchrun.cluster import Cluster
from harness.runtime.torchrun.rounds import Round
from harness.training.record import folder


class TorchrunLauncher:
    """A `last` run closes a test. Its body makes the default group, if it wants one, through `round`."""

    def __init__(self, cluster: Cluster, last: bool = False) -> None:
        self._cluster, self._last = cluster, last
        self.round: Round | None = None

    def place(self, options: Options) -> choice.Placement:
        if options.nodes > 1 or options.node_local:
            raise WrongHardware("needs emulated nodes, and under torchrun the nodes are real")
        if options.world_size != self._cluster.size:
            raise WrongHardware(
                f"needs {options.world_size} ranks, and torchrun launched {self._cluster.size}"
            )
        if dist.is_initialized():  # the suite's own group
            on_cpu, is_this_runs_wish = device().type == "cpu", options.backend != self._cluster.requested
            if is_this_runs_wish and options.backend != "auto" and on_cpu != (options.backend == "gloo"):
                raise WrongHardware(f"needs {options.backend}, and the suite has made another default group")
            if on_cpu:
                return choice.Placement("gloo")
        return choice.place(options.backend, int(os.environ["LOCAL_WORLD_SIZE"]))

    def launch(self, body: Callable[[], Any], options: Options, backend: str, caller: Caller) -> RunOutcome:
        __tracebackhide__ = True
        if self._cluster.must_stop:
            raise RunError(f"No further run is possible: {self._cluster.must_stop}.")
        # Keep the rounds in step, even if the test has failed on some ranks before a call of `ranks.run`.
        while len(set(closing := self._cluster.gather(self._last, options.timeout))) > 1:
            if not self._last:
                left = [rank for rank, closes in enumerate(closing) if closes]
                raise RunError(f"{name_ranks(left)} left the test before this call of ranks.run")
        if refusal := self._claim_record(options):
            body, options = functools.partial(_refuse, refusal), options.but(record="")
        playing = self.round = Round(self._cluster, options, backend, caller)

        def in_a_world() -> Any:
            playing.ensure_world()
            return body()

        try:
            return playing.play(body if self._last else in_a_world)
        finally:
            self.round = None

    def _claim_record(self, options: Options) -> str | None:
        """Rank 0 empties the folder before any rank writes, or tells all why it cannot."""
        if not options.recording:
            return None
        refusal: str | None = None
        try:
            if self._cluster.rank == 0:
                folder.claim(options.recording.path)
        except ValueError as error:
            refusal = str(error)
        refusals: list[str | None] = self._cluster.gather(refusal, options.timeout)
        return refusals[0]


def _refuse(why: str) -> None:
    raise ValueError(why)
