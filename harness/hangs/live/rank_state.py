"""What this rank can say of itself at a stall: its calls, and where its threads are."""

import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch.distributed as dist

from harness._torch import c10d, compat
from harness._util import clock, timing
from harness._util.calls import POINT_TO_POINT, compact, group_label
from harness._util.frames import Role, roles_of, site_of, users_frames
from harness.hangs.dumps.diagnosis import Seen
from harness.hangs.dumps.entries import op_named
from harness.hangs.dumps.flight_recorder import history_of, lane_key, pair_key
from harness.hangs.dumps.history import CallSequence, End, History, Shape
from harness.hangs.live import evidence
from harness.hangs.live.journal import Journal
from harness.hangs.rank.threads import Examiner
from harness.hangs.records import MAKE_GROUP, Doing, ThreadState
from harness.intercept import tap
from harness.intercept.signatures import OPS

_C10D = dist.distributed_c10d
_OPS = {op for op, _ in OPS.values()}


class RankReader:
    """Make it on the thread that trains."""

    def __init__(self) -> None:
        self._recorders = compat.flight_recorders()
        self.journal = Journal(self._recorders)
        tap.add(self.journal)
        self._examiner = Examiner(0, None)
        self._thread = threading.get_ident()
        self._place: object = None
        self._looks = 0  # in a row, at which the thread was at that place
        self.error: BaseException | None = None

    def progress(self) -> object:
        """It changes whenever a call is made or ends."""
        place = [(id(frame), frame.f_lasti) for frame in self._stack()[:1]]
        self._place, self._looks = place, self._looks + 1 if place == self._place else 0
        statuses = [pickle.loads(dump(False, False, False))["pg_status"] for dump in self._recorders.values()]
        return self.journal.count, statuses

    def is_loading(self) -> bool:
        return any(_module(frame).startswith("torch.utils.data") for frame in self._stack())

    def read(self, thorough: bool = False) -> tuple[History, Seen]:
        history, rank = History(), dist.get_rank()
        groups = {str(name): _members(group) for group, name in c10d.group_names().items()}
        for dump in self._recorders.values():
            part = history_of(pickle.loads(dump(True, True, False)), rank, groups)
            offset = history.newest
            for lane in part.lanes.values():
                lane.numbers[:] = type(lane.numbers)("q", (number + offset for number in lane.numbers))
            history.lanes |= part.lanes
            history.batches |= {number + offset: first + offset for number, first in part.batches.items()}
            history.wrapped |= part.wrapped
        self.journal.add_to(history)
        if self.error:
            return history, Seen((self._failed(self.error),), False, True)
        self._examiner.state(None, False)
        clock.sleep(timing.ATTACH_GLANCE)  # to see whether torch's own threads are at work
        self.progress()
        state = self._examiner.state(None, False, spins=any(lane.queued for lane in history.lanes.values()))
        main, *others = state.threads
        doing = Doing.ACTIVE
        if self._looks and (stack := self._stack()):
            self._add_unrecorded(history, stack, rank)
            if evidence.waits(stack[0], state.threads, history, self.journal, thorough):
                doing = Doing.BLOCKED
        main = main._replace(doing=doing)
        return history, Seen((main, *others), state.busy, False)

    def _stack(self) -> list[FrameType]:
        frame = sys._current_frames().get(self._thread)
        stack = [outer for outer, _ in traceback.walk_stack(frame)] if frame else []
        # The emulated NCCL stands for native code.
        inside = [
            depth for depth, outer in enumerate(stack) if Role.NATIVE in roles_of(outer.f_code.co_filename)
        ]
        return stack[max(inside, default=-1) + 1 :]

    def _failed(self, error: BaseException) -> ThreadState:
        frames = [
            (each.filename, each.lineno or 0, each.name) for each in traceback.extract_tb(error.__traceback__)
        ]
        words = f"the {type(error).__name__} of a broken connection"
        return ThreadState("MainThread", Doing.BLOCKED, users_frames(frames[::-1]), handling=words)

    def _add_unrecorded(self, history: History, stack: list[FrameType], rank: int) -> None:
        """A group's making is in no record, and nor is a call until NCCL has connected for it."""
        frame = next((frame for frame in stack[:4] if frame.f_globals is vars(_C10D)), None)
        if frame is None:
            return
        given, function, site = frame.f_locals, frame.f_code.co_name, site_of(frame)
        if function == c10d.MAKES_GROUPS and given["global_ranks_in_group"]:
            lane = CallSequence(
                group_label(given.get("group_desc")), compact(given["global_ranks_in_group"]), False, 1
            )
            key, shape = f"make {given['group_name']}", Shape(MAKE_GROUP, (), site, True)
        elif (op := op_named(function.removeprefix("i"))) in _OPS and "nccl" in self._recorders:
            group = given.get("group") or c10d.default_group()
            if "nccl" not in dist.get_backend_config(group) or not getattr(
                given.get("tensor"), "is_cuda", True
            ):
                return
            members = _members(group)
            key, shape = (
                lane_key(group.group_name, "nccl", members),
                Shape(op, (), site, True, first_use=True),
            )
            if op in POINT_TO_POINT:
                if (peer := given.get("group_dst", given.get("group_src"))) is None:
                    return
                key, members = pair_key(key, op, rank, members[peer]), compact([rank, members[peer]])
            elif history.wrapped:  # its earlier calls may have dropped out of the ring
                return
            lane = CallSequence(group_label(group.group_desc), members, True, 1)
        else:
            return
        lane.add(shape, 1 + history.newest, End.UNFINISHED)
        history.lanes.setdefault(key, lane)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _members(group: Any) -> Sequence[int]:
    return compact(dist.get_process_group_ranks(group))
