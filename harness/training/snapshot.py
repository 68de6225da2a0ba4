"""What a rank tells the supervisor of each step. Its size does not depend on the tensors' sizes."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from harness._util.frames import Site
from harness.training.keys import Key, Settings
from harness.training.ranksets import Ranks

REPLICATE, SHARD, CONTEXT, TENSOR, PIPELINE, EXPERT = AXES = (
    "replicate",
    "shard",
    "context",
    "tensor",
    "pipeline",
    "expert",
)


class Axis(NamedTuple):
    """Ranks that hold one parameter between them."""

    name: str
    ranks: Ranks
    splits: bool  # else each holds the same part of it


class Mark(NamedTuple):
    """Stands for a rank's piece of a tensor."""

    place: Hashable  # the same on ranks that hold the same part of it
    digest: int
    norm: float
    epsilon: float = 0.0  # of its dtype
    varies: bool = True  # not all zeros or ones, so two ranks cannot come by it by chance


class Role(NamedTuple):
    """What a rank knows of a parameter."""

    model: int = 1  # 0 if it is in no module
    axes: tuple[Axis, ...] = ()  # from its wrappers, or from the collectives that touch it or its gradient
    assumed: Ranks = ()  # no wrapper looks after it, but those of the parameters around it span these
    may_be_split: bool = False  # activations are exchanged around it, or DDP was told to leave it alone
    is_matrix: bool = False
    held: bool = True  # by this optimizer
    reached: bool = True  # by a backward pass since the last step
    idle: bool = False  # it is held and wants a gradient, but has none, and its model did not run
    orphan: bool = False  # it has a gradient, and no optimizer has stepped it
    claimed: bool = False  # by an optimizer that has yet to take a step
    unreduced: bool = False  # FSDP2 is keeping back some of its gradient
    uncleared: bool = False  # backward added to the gradient of the last step


class Epoch(NamedTuple):
    """One pass over a dataset."""

    number: int  # counts the passes on this rank
    dataset: int  # its identity on this rank
    size: int | None  # of the dataset
    site: Site
    share: int | None = None  # the sampler's `rank`, if it is a distributed one
    split: str | None = None  # the settings by which torch's DistributedSampler splits it
    order: Hashable = None  # of a sampler that shuffles, once it is known
    length: int | None = None  # how many samples this rank draws before any may come again, if none can
    same_rng: str | None = None  # a generator from which two workers have drawn the same numbers
    workers: int = 0


class Read(NamedTuple):
    """A batch that a loader gave, or that a model was called on, and that a backward pass then reached."""

    samples: tuple[int, ...]  # a digest of each, or of the first few thousand
    site: Site
    source: Hashable = None  # tells apart a step's loaders, or the modules that it calls one by one
    epoch: Epoch | None = None
    result: int | None = None  # a digest of what the model made of it, unless that drew random numbers
    worker: int | None = None  # which of several copies of an IterableDataset gave it


class Snapshot(NamedTuple):
    """One step of one optimizer."""

    optimizer: int  # counts them on this rank
    step: int  # of the run; several optimizers may make one step between them
    site: Site
    marks: dict[Key, Mark]
    roles: dict[str, Role]
    settings: Settings
    family: tuple[
        str, ...
    ] = ()  # what it holds, and what no other does in its models; in its first step only
    joins: int = 0  # how many of DDP's `join` blocks have begun
    drawn: tuple[Read, ...] = ()
    fed: tuple[Read, ...] = ()
    draws_mislead: bool = False  # the model got only a part of them, or they stand for samples made later
    data_peers: Ranks = ()  # those that a wrapper expects to read other samples
    tensor_peers: Ranks = ()  # and the same samples
    stage_peers: Ranks = ()  # those that it trades activations for gradients with
    exchanges: frozenset[tuple[str, Ranks]] = frozenset()  # collectives on activations in a forward pass
    reductions: Mapping[Ranks, int] = {}  # how many each group has made in backward since the last step
    communicates: bool = False
    has_masters: bool = False  # the optimizer holds copies, whose gradients the program fills in
    spreads_weights: bool = False  # the optimizer hands its results round, so they always agree
    probes: Mapping[str, Any] = {}  # by rule, what it has measured for itself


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


class Wrapped(NamedTuple):
    """A rank is about to wrap a model in DDP."""

    ranks: Ranks
    trained: tuple[str, ...]
    frozen: tuple[str, ...]


class Unused(NamedTuple):
    """The parameters whose gradients a rank's DDP still waits for, after the latest backward pass."""

    names: tuple[str, ...]
    frozen: bool  # since DDP was made
    searches: bool  # it has `find_unused_parameters`
