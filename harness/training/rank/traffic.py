"""What a rank's collectives say of parallelism that is written by hand."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from harness._torch import training_taps as taps
from harness.intercept.chain import Use
from harness.training.rank.parts import Part
from harness.training.rank.tensors import tensors_in
from harness.training.ranksets import Ranks
from harness.training.snapshot import REPLICATE, SHARD, Axis

PASSING, SUMMING = {"send", "recv", "all_to_all"}, {"all_reduce", "reduce", "reduce_scatter"}
SPREADING = {"all_gather", "broadcast"}

_MOST_SPANS = 4096  # of one storage


class Traffic:
    def __init__(self) -> None:
        self.reductions: Counter[Ranks] = Counter()  # in backward passes
        self.ops: set[str] = set()  # since the latest optimizer step began
        self.is_stage = False  # a backward pass began or ended at an activation
        self._peers: dict[str, set[int]] = {"send": set(), "recv": set()}
        self._spans = (
            WeakIdKeyDictionary()
        )  # for each storage, the axes that collectives have shown for parts of it
        self._seen: set[object] = set()
        self._around_exchanges: set[int] = set()  # modules
        self._before_exchanges: set[int] | None = None  # modules, if the loop itself makes exchanges
        self.start_step()

    def start_step(self) -> None:
        self.exchanges: set[tuple[str, Ranks]] = set()
        self.dtypes: set[torch.dtype] = set()  # in which ranks have added up or passed on values
        self.communicates = False

    @property
    def stage_peers(self) -> Ranks:
        return tuple(sorted(self._peers["send"] & self._peers["recv"])) if self.is_stage else ()

    def add(self, use: Use, arguments: dict[str, Any], in_backward: bool, called: list[nn.Module]) -> None:
        """`called` are the models whose results await a backward pass."""
        op, ranks = use.signature.op, tuple(sorted(use.group.members))
        tensors = [each for each in tensors_in(arguments) if each.is_floating_point()]
        if not tensors or len(ranks) == 1:
            return
        self.ops.add(op)
        open_modules = taps.this_thread.open
        if op == "all_reduce":
            self._note(tensors, Axis(REPLICATE, ranks, splits=False))
        elif op == "reduce_scatter" or (op == "all_gather" and (open_modules or in_backward)):
            side = "output" if op == "reduce_scatter" else "input"
            shards = [value for name, value in arguments.items() if name.startswith(side)]
            self._note(tensors_in(shards), Axis(SHARD, ranks, splits=True))
        if all(each.numel() == 1 for each in tensors):  # a loss, a norm or a flag
            return
        self.communicates = True
        if op not in SPREADING:
            self.dtypes.add(tensors[0].dtype)
        if in_backward:
            self.reductions[ranks] += op in SUMMING
        elif op in self._peers and not open_modules:
            self._peers[op].update(() if use.peer is None else [use.peer])
        elif (open_modules or called) and _moves_activations(op, tensors):
            self.exchanges.add((op, ranks))
            self._locate(op, called)

    def _note(self, tensors: Iterable[torch.Tensor], axis: Axis) -> None:
        for tensor in filter(_is_plain, tensors):
            if len(spans := self._spans.setdefault(tensor.untyped_storage(), set())) < _MOST_SPANS:
                spans.add((*_span(tensor), axis))

    def _locate(self, op: str, called: list[nn.Module]) -> None:
        """An exchange can serve the parameters of the module that makes it, less those already used."""
        thread = taps.this_thread
        maker = next(
            (each for each in reversed(thread.open) if next(each.parameters(), None) is not None), None
        )
        if maker is None:
            before = {id(each) for model in called for each in model.modules() if not _may_feed(each, op)}
            self._before_exchanges = before & (
                before if self._before_exchanges is None else self._before_exchanges
            )
        elif (key := (id(maker), op, len(thread.finished))) not in self._seen:
            self._seen.add(key)
            self._around_exchanges |= {
                id(each) for each in maker.modules() if id(each) not in thread.finished or _may_feed(each, op)
            }

    def may_split(self, part: Part) -> bool:
        """Whether it may be an expert or a slice, even if all ranks start with the same values."""
        after = self._before_exchanges is not None and part.module not in self._before_exchanges
        return part.holder.numel() > 1 and (after or part.module in self._around_exchanges)

    def axes_of(self, tensors: Iterable[torch.Tensor | None]) -> tuple[Axis, ...]:
        """A parameter is replicated over ranks that all_reduce it or its gradient, and sharded over those
        that gather it for a pass, or scatter into its gradient."""
        axes = set()
        for tensor in tensors:
            if tensor is not None and _is_plain(tensor):
                first, last = _span(tensor)
                spans = self._spans.get(tensor.untyped_storage(), ())
                axes |= {axis for start, stop, axis in spans if start <= first < last <= stop}
        return tuple(sorted(axes))


def _moves_activations(op: str, tensors: list[torch.Tensor]) -> bool:
    is_statistic = op not in PASSING and all(each.ndim <= 1 for each in tensors)
    return op != "broadcast" and not is_statistic and not taps.is_managed_collective()


def _may_feed(module: nn.Module, op: str) -> bool:
    """A table that is split over the ranks is looked up first, and its results are sent round after."""
    return op != "all_gather" and isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.nbytes
