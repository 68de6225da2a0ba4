"""How the ranks' state differs from that of another run, which it must equal bit for bit."""

from collections.abc import Iterator, Mapping

from harness._util.wording import name_ranks
from harness.training.compare.pair import Pair
from harness.training.keys import BUFFER, STATE, WEIGHT, Key, comparable
from harness.training.update import Update


def state_problems(
    found: Update, due: Update, same_mesh: bool = True, own_buffers: bool = True
) -> Iterator[str]:
    """What differs by rank must be each rank's own on the same mesh. On another it has no right value."""
    pair = Pair(due, found)
    keys = [key for key in pair.keys(WEIGHT, BUFFER, STATE) if not _is_blank(pair, key)]
    varying = [key for key in keys if key in due.others and key.kind != WEIGHT]
    for key in (key for key in keys if key not in varying):
        if fact := pair.difference(key, 0):
            yield fact
        elif ranks := [rank for rank, piece in found.pieces[key].items() if piece.dtype != due.dtype(key)]:
            dtype = found.pieces[key][ranks[0]].dtype
            yield f"{key} is {dtype} on {name_ranks(ranks)}, but {due.dtype(key)} in {due.record}."
    for key in varying if same_mesh else ():
        has, had = (_bits(each, key) for each in (found, due))
        if (own_buffers or key.kind != BUFFER) and (
            ranks := [rank for rank in has if has[rank] != had[rank]]
        ):
            yield f"{key} differs from {due.record} on {name_ranks(ranks)}.{_whose(has[ranks[0]], had)}"
    for name in dict.fromkeys(name for facts in due.facts.values() for name in facts["values"]):
        values = {rank: facts["values"].get(name) for rank, facts in due.facts.items()}
        had = {rank: comparable(value) for rank, value in values.items()}
        for rank, facts in found.facts.items() if same_mesh or len(set(had.values())) == 1 else ():
            own, value = rank if same_mesh else 0, facts["values"].get(name)
            if comparable(value) != had[own]:
                whose = _whose(comparable(value), had)
                yield f"{name} is {value} on rank {rank}, but {values[own]} in {due.record}.{whose}"


def rng_problems(found: Update, due: Update, last: Update) -> Iterator[str]:
    """Of the generators that training has drawn from by its `last` step."""
    for name in found.facts[0]["rng"]:
        has, had, end = (
            {rank: facts["rng"].get(name) for rank, facts in each.facts.items()}
            for each in (found, due, last)
        )
        if had != end and (ranks := [rank for rank in has if has[rank] != had[rank]]):
            fix = _whose(has[ranks[0]], had) or " Save each rank's state, and restore it last."
            yield f"the RNG state was not restored on {name_ranks(ranks)}: it is {name}'s generator.{fix}"


def _whose(value: object, saved: Mapping[int, object]) -> str:
    fix = "It differs by rank, so each rank must save and load its own, under a key of its own."
    return next((f" It came back as rank {rank}'s. {fix}" for rank in saved if saved[rank] == value), "")


def _bits(update: Update, key: Key) -> dict[int, object]:
    pieces = {rank: update.pieces.get(key, {}).get(rank) for rank in update.facts}
    return {rank: each and (each.dtype, each.place, each.values.tobytes()) for rank, each in pieces.items()}


def _is_blank(pair: Pair, key: Key) -> bool:
    """An optimizer's state of zeros is what it would make for itself at that parameter's first gradient."""
    held = [each.tensors[key] for each in (pair.first, pair.second) if key in each.tensors]
    return key.is_of(STATE) and len(held) == 1 and not held[0].any()
