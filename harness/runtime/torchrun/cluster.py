"""This process's part in a torchrun job: how it agrees with the others, and how it ends the job."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from harness._util import clock, timing
from harness._util.wording import name_ranks
from harness.runtime.torchrun.mailbox import Mailbox
from harness.runtime.torchrun.meeting import meet


class Cluster:
    def __init__(self, requested: str, seconds: float, say: Callable[[str], None]) -> None:
        self.store, self.rank, self.size = next(dist.rendezvous("env://"))
        os.environ.setdefault("NODE_RANK", os.environ.get("GROUP_RANK", "0"))
        try:
            attempt = meet(dist.PrefixStore("mesh-harness", self.store), self.rank, self.size, seconds)
        except RuntimeError:
            say(f"\nFAILED collecting: the job ends here.\n\nrank 0 did not come within {seconds:g} s.")
            os._exit(1)
        self.prefix = f"mesh-harness/{attempt}"
        self.mail, self.courier_mail = Mailbox(self.prefix), Mailbox(self.prefix)
        self.supervisor_mail = Mailbox(self.prefix) if self.rank == 0 else None
        self.requested, self.say, self.agent_pid = requested, say, os.getppid()
        self.doing = "collecting"
        self.must_stop: str | None = None  # why no further round is possible
        self._steps = 0

    def next_name(self) -> str:
        self._steps += 1
        return str(self._steps)

    def gather(self, value: object, seconds: float) -> list[Any]:
        """Every rank's value. If some rank does not come, the job ends."""
        name = self.next_name()
        try:
            self.mail.pin(f"{name}/{self.rank}", value)
            values = self.mail.collect([f"{name}/{rank}" for rank in range(self.size)], seconds)
        except RuntimeError as error:
            self.lose_store(error)
        if absent := [rank for rank in range(self.size) if rank not in values]:
            self.end(
                f"{name_ranks(absent)} did not come within {seconds:g} s.", speaks=self.rank == min(values)
            )
        return list(values.values())

    def lose_store(self, error: Exception, known: str = "") -> NoReturn:
        cause = str(error).partition("\n")[0]
        text = f"rank {self.rank} lost the job's store, so the first node is gone: {cause}\n{known}"
        self.end(text, speaks=os.environ.get("LOCAL_RANK") == "0")

    def end(self, text: str, speaks: bool) -> NoReturn:
        """Fail the job from any thread."""
        if speaks:
            self.say(f"\nFAILED {self.doing}: the job ends here.\n\n{text}")
        self.leave(speaks, timing.COME_BACK if not self.must_stop else timing.LAST_REPORT)
        os._exit(1)

    def leave(self, has_reported: bool, seconds: float = timing.LAST_REPORT) -> None:
        """torchrun kills a node's other ranks when one fails, so none may go before the report is out."""
        try:
            if has_reported:
                self.courier_mail.pin("reported", True)
                clock.sleep(timing.LINGER)  # the store may end with this process
            else:
                self.courier_mail.collect(["reported"], seconds)
        except RuntimeError:
            clock.sleep(0 if has_reported else timing.LINGER)
