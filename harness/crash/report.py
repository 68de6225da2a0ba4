"""Words what a crash test has found: where the kill lands, what the restart does, and the fix."""

import os
import textwrap
from collections.abc import Callable, Sequence

from harness._util import frames
from harness._util.wording import counted, listed
from harness.crash.history import Change, Data
from harness.crash.judge import Failure
from harness.crash.restarts import Trouble
from harness.crash.states import Kill, Loss, States
from harness.files.report import VERBS, lines_of, shown

_MOST_LINES = 3
_RENAME = "Write to another name and rename it when it is complete, and resume only from such a name."
_TOGETHER = "Write all the files of a checkpoint into a new folder, and then rename that folder."
_WAIT = "Wait for every rank's files, with dist.barrier(), before the checkpoint is marked or renamed."
_JOIN = "Wait for the asynchronous save to finish before the checkpoint is marked, renamed or replaced."
_KEEP = "Remove or replace the old checkpoint only once the new one is complete, and is the one to be picked."
_SYNC = "Call os.fsync on each file before the rename or the marker, and on its folder afterwards."
_SAVE_ALL = (
    "Save and load all that training depends on: optimizer, scheduler, RNG state and place in the data."
)
_PICK = "Resume from the newest checkpoint, by its number. If that needs a flag, give it with --resume-args."
_LOAD = "No save was cut short, so look at how the job loads its checkpoint."


def words(states: States, failures: Sequence[Failure], kills: int, again: Callable[[int], str]) -> str:
    """A part for each kind of trouble, with its first kill."""
    parts = []
    for trouble in dict.fromkeys(failure.restart.trouble for failure in failures):
        first, *others = [failure for failure in failures if failure.restart.trouble is trouble]
        assert trouble
        share = f"{len(others) + 1} of {counted(kills, 'possible kill')}"
        parts.append(
            f"ResumeFault: after {share}, the job {trouble.value}.\n"
            f"{_row('killed', _killed(states, first.kill))}\n{_row('restart', _restart(states, first))}\n"
            f"{_fix(states, first)}\nAgain: {again(first.point)}"
        )
    return "\n\n".join(parts)


def _row(name: str, lines: list[str]) -> str:
    return f"  {name:<9}{textwrap.indent(chr(10).join(lines), ' ' * 11).lstrip()}"


def _act(change: Change) -> str:
    event = change.event
    who = f"rank {change.rank.number}" if change.rank else "the command"
    what = f"{shown(event.other)} to {shown(event.path)}" if event.kind == "rename" else shown(event.path)
    places = [frames.place((frame,)) for frame in lines_of(frames.parse_dump(event.stack))]
    where = f", at {' from '.join(places)}" if places else ""
    return f"{who} {VERBS[event.kind]} {what}{' in the background' if change.actor.background else ''}{where}"


def _is_midway(states: States, change: Change) -> bool:
    """Whether more is to be written to its file."""
    nodes = {*change.data, *change.names.values()}
    later = states.changes[states.changes.index(change) + 1 :]
    is_begun = change.event.kind in ("create", "truncate")
    return change.unfinished or (is_begun and any(nodes & each.data.keys() for each in later))


def _pending(states: States, kill: Kill) -> list[Change]:
    """What each writer would have done next to a file, in the same save."""
    step = max((change.step for change in states.last_in(kill.cut)), default=0)
    rests = [own[count:] for own, count in zip(states.writers, kill.cut, strict=True)]
    nexts = [
        next((each for each in rest if each.event.kind not in ("mkdir", "sync")), None) for rest in rests
    ]
    return [change for change in nexts if change and (change.step <= step or change.actor.background)]


def _killed(states: States, kill: Kill) -> list[str]:
    last = states.last_in(kill.cut)
    midway = [change for change in last if _is_midway(states, change)]
    lines = [f"{'while' if change in midway else 'after'} {_act(change)}" for change in last[:_MOST_LINES]]
    pending = [each for each in _pending(states, kill) if each.actor not in {one.actor for one in midway}]
    lines += [f"before {_act(change)}" for change in pending[:_MOST_LINES]]
    if kill.loss is not Loss.NOTHING:
        whole, left = states.tree(Kill(kill.cut)), states.tree(kill)
        lost = [
            shown(path)
            for path, entry in whole.items()
            if isinstance(entry, Data) and left.get(path) != entry
        ]
        lines.append(
            f"by a power loss, before an fsync has covered {listed(lost or ['the folder'], limit=3)}"
        )
    return lines or ["before it has written anything"]


def _restart(states: States, failure: Failure) -> list[str]:
    restart, tree = failure.restart, states.tree(failure.kill)
    read = [path for path in restart.read if path in tree]
    if len(read) > _MOST_LINES and (common := os.path.commonpath(read)) != str(states.history.folder):
        read = [common]
    line = (
        f"picks {listed([shown(path) for path in read], limit=_MOST_LINES)}"
        if read
        else "reads no file there"
    )
    if restart.first_step:
        line += (
            ", and starts afresh"
            if restart.first_step == 1
            else f", and goes on at step {restart.first_step}"
        )
    due = f" A save after step {failure.due - 1} had finished." if failure.due > 1 else ""
    return [f"{line}.{due}", *restart.detail.splitlines()]


def _fix(states: States, failure: Failure) -> str:
    kill, trouble = failure.kill, failure.restart.trouble
    if kill.loss is not Loss.NOTHING:
        return _SYNC
    if kill.cut in states.between_saves and not _pending(states, kill):
        return {Trouble.DIFFERS: _SAVE_ALL, Trouble.FALLS_BACK: _PICK}.get(trouble or Trouble.FAILS, _LOAD)
    last = states.last_in(kill.cut)
    if trouble is Trouble.FALLS_BACK and any(each.event.kind in ("remove", "rename") for each in last):
        return _KEEP
    for mark in last:
        # A thread is taken to follow all that its process has done so far, so it may seem to follow the mark.
        behind = [
            each
            for each in _pending(states, kill)
            if each.actor.background > mark.actor.background or not states.has(states.past[each], mark)
        ]
        if behind and mark.event.kind != "mkdir" and not _is_begun_alike(mark, behind):
            return _JOIN if any(each.actor.background for each in behind) else _WAIT
    return _TOGETHER if any(each.event.kind == "rename" for each in last) else _RENAME


def _is_begun_alike(change: Change, others: list[Change]) -> bool:
    """Then it is one more shard, and marks nothing."""
    return any(other.event.stack == change.event.stack for other in others)
