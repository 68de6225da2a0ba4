"""With `only_ranks`: a group's absent members do as the nearest present one before them does."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._torch import cuda
from harness._torch.patches.distributed import NEW_GROUP

present: frozenset[int] = frozenset()  # all, if it is empty


def among(members: Sequence[int]) -> list[int]:
    """By rank in the group."""
    return [number for number, rank in enumerate(members) if not present or rank in present]


class _Done:
    def wait(self) -> None:
        pass


class Partial:
    """The calls of gloo that transfers.py makes, for a whole group, over a gloo of its present members."""

    def __init__(self, gloo: Any, rank: int, size: int, here: list[int]) -> None:
        self._gloo, self._rank, self._here = gloo, rank, here
        self._stand_ins = [max(sum(each <= member for each in here) - 1, 0) for member in range(size)]

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self._stand_ins)

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        if options.reduceOp == dist.ReduceOp.SUM:
            tensors[0].mul_(self._stand_ins.count(self._gloo.rank()))
        return self._gloo.allreduce(tensors, options)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:
        options.rootRank = self._stand_ins[options.rootRank]
        return self._gloo.broadcast(tensors, options)

    def allgather(self, wholes: list[list[Tensor]], parts: list[Tensor]) -> Any:
        work = self._gloo.allgather([[wholes[0][member] for member in self._here]], parts)
        work.wait()
        for member, stand_in in enumerate(self._stand_ins):
            wholes[0][member].copy_(wholes[0][self._here[stand_in]])
        return work

    def alltoall_base(self, received: Tensor, data: Tensor, expected: Any, sent: Any, options: Any) -> Any:
        """An absent member sends this rank what this rank sends it, or else what this rank keeps."""
        targets, pieces = received.zero_().split(expected), data.split(sent)
        sizes = [[each[member] for member in self._here] for each in (expected, sent)]
        arrived, leaving = data.new_empty(sum(sizes[0])), torch.cat([pieces[each] for each in self._here])
        (work := self._gloo.alltoall_base(arrived, leaving, *sizes, options)).wait()
        sources = dict(zip(self._here, arrived.split(sizes[0]), strict=True))
        for member, target in enumerate(targets):
            choices = sources.get(member, pieces[member]), pieces[self._rank], target
            target.copy_(next(each for each in choices if len(each) == len(target)))
        return work

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._gloo.send(tensors, self._here.index(peer), tag) if peer in self._here else _Done()

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        if peer in self._here:
            return self._gloo.recv(tensors, self._here.index(peer), tag)
        tensors[0].zero_()
        return _Done()


def _without_gloo(make: Any) -> Any:
    """torch's fake backend takes each rank to be like this one."""

    @functools.wraps(make)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make).bind(*args, **kwargs)
        if present and "gloo" in (backend := call.arguments["backend"]):
            cuda.register_fake_backend()
            call.arguments["backend"] = backend.replace("gloo", "fake")
        return make(*call.args, **call.kwargs)

    return make_group


@functools.cache
def _install() -> None:
    NEW_GROUP.wrap(_without_gloo)


def configure(ranks: Sequence[int] | None) -> None:
    global present
    if present := frozenset(ranks or ()):
        _install()
