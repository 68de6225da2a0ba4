"""What a rank tells the supervisor of each step. A note's size does not depend on the tensors' sizes."""

from collections.abc import Hashable
from typing import NamedTuple

from harness._util.frames import Site
from harness.training.pieces import Key, Settings

Ranks = tuple[int, ...]


class Mark(NamedTuple):
    """Stands for a rank's piece of a tensor."""

    place: Hashable  # the same on ranks that hold the same part of it
    digest: int
    norm: float
    epsilon: float  # of its dtype


class Role(NamedTuple):
    """What a rank knows of a parameter."""

    model: int  # 0 if it is in no module
    peers: Ranks | None  # the ranks that hold it or a shard of it, where a wrapper or a mesh says so
    held: bool  # by this optimizer
    orphan: bool  # it has a gradient, and no optimizer holds it
    private: bool  # DDP was told to leave it alone
    adopted: bool  # no wrapper looks after it, so its peers are those of the parameters around it


class Epoch(NamedTuple):
    """One pass of a DistributedSampler."""

    number: int  # counts the passes of all samplers on this rank
    dataset: int  # its identity on this rank
    rows: int
    replicas: int
    share: int  # the sampler's `rank`
    seed: int | None  # None if it does not shuffle
    epoch: int
    finished: bool
    site: Site

    @property
    def order(self) -> int | None:
        return None if self.seed is None else self.seed + self.epoch


class Feed(NamedTuple):
    """A call of a model whose result went through a backward pass."""

    rows: tuple[int, ...]  # a digest of each row of its inputs, or of the first few thousand
    callee: str  # tells apart the modules that a program calls one by one
    loader_pass: int  # how many passes of DataLoaders this rank had begun
    epochs: tuple[Epoch, ...]
    site: Site


class Fault(NamedTuple):
    rule: str
    what: str
    cause: str
    ranks: Ranks = ()
    facts: tuple[str, ...] = ()
    sites: tuple[tuple[str, Site], ...] = ()  # beside that of the step
    step: int | None = None  # if it began before the step at which it was found


class Snapshot(NamedTuple):
    lane: tuple[int, int]  # which optimizer, and which of DDP's `join` blocks
    index: int  # type: ignore[assignment]  # among the steps of that lane
    step: int
    site: Site
    marks: dict[Key, Mark]
    roles: dict[str, Role]
    settings: Settings
    feeds: tuple[Feed, ...]
    data_peers: Ranks
    tensor_peers: Ranks
    passes_activations: bool  # as a stage of a pipeline or an expert does
    splits_layers: bool  # its forward pass makes collectives that no wrapper or mesh accounts for
    spreads_weights: bool  # the optimizer hands its results round, as ZeRO does, so they always agree
    faults: tuple[Fault, ...]  # those that one rank can see


class Wrote(NamedTuple):
    """A rank has added a file to the record."""

    step: int
    file: str
    size: int
    checksum: int


class LeftOut(NamedTuple):
    """A rank's record stops before this step."""

    step: int
    limit: str | None  # None if the user asked for no more steps


Note = Snapshot | Wrote | LeftOut
