"""Says which parameters have left DDP waiting. It is added to the report of a run that fails."""

from collections import defaultdict

from harness._util.wording import listed, name_ranks
from harness.training.ranksets import alike
from harness.training.snapshot import Unused, Wrapped


class DdpHints:
    def __init__(self) -> None:
        self._wrapped: dict[int, list[Wrapped]] = defaultdict(list)
        self._unused: dict[int, Unused] = {}

    def add(self, rank: int, note: Wrapped | Unused) -> None:
        if isinstance(note, Wrapped):
            self._wrapped[rank].append(note)
        else:
            self._unused[rank] = note

    def text(self) -> str:
        return self._frozen_apart() or self._left_unused()

    def _frozen_apart(self) -> str:
        for notes in zip(*self._wrapped.values(), strict=False):
            by_rank = dict(zip(self._wrapped, notes, strict=True))
            for rank, note in sorted(by_rank.items()):
                for other in (other for other in note.ranks if other in by_rank):
                    if names := [name for name in note.frozen if name in by_rank[other].trained]:
                        return (
                            f"DDP was given {listed(names, limit=4)} frozen on rank {rank}, but not on rank "
                            f"{other}. Set requires_grad alike on every rank before wrapping the model. "
                            "If only some ranks use a parameter, pass find_unused_parameters=True."
                        )
        return ""

    def _left_unused(self) -> str:
        lines = []
        for ranks in alike({rank: note for rank, note in self._unused.items() if note.names}):
            note = self._unused[ranks[0]]
            if note.frozen:
                why = "requires_grad was switched off after DDP was made. Freeze it before wrapping the model"
            elif note.searches:
                why = "forward used it, but the loss does not, which find_unused_parameters=True cannot see. "
                why += "Return from forward only what the loss uses"
            else:
                why = "this batch left it unused. Use every parameter in each step"
            option = (
                "" if note.searches else ", or pass find_unused_parameters=True to DistributedDataParallel"
            )
            lines.append(
                f"On {name_ranks(ranks)}, DDP still waits for the gradient of {listed(note.names, limit=4)}: "
                f"{why}{option}."
            )
        return "\n".join(lines)
