"""How the ranks' states differ from those of another run, which they must equal bit for bit."""

from collections.abc import Iterator, Sequence

from harness._util.wording import name_ranks
from harness.training.checks.captured import Captured, State
from harness.training.compare.expected import differences, exactly
from harness.training.keys import BUFFER, STATE, WEIGHT, Key, comparable
from harness.training.pieces import Piece, Pieces

_OWN = "It differs by rank, so each rank must save and load its own, under a key of its own."


def state_problems(
    found: Sequence[State],
    expected: Sequence[State],
    other: str = "the saved run",
    same_mesh: bool = True,
    own_buffers: bool = True,
) -> Iterator[str]:
    """What differs by rank must be each rank's own on the same mesh. On another it has no right value."""
    ours, theirs = _without_blank_state(found, expected), _without_blank_state(expected, found)
    varying = _varying(theirs)
    ours_alike, theirs_alike = ([_without(pieces, varying) for pieces in each] for each in (ours, theirs))
    yield from differences(ours_alike, exactly(theirs_alike), other)
    for key, piece in theirs_alike[0].items():
        if ours[0][key].dtype != piece.dtype:
            yield f"{key} is {ours[0][key].dtype}, but {piece.dtype} in {other}."
    for key in varying if same_mesh else ():
        if own_buffers or key.kind != BUFFER:
            yield from _own_tensor_problems(key, ours, theirs, other)
    if ranks := [rank for rank, state in enumerate(found) if state.steps_done != expected[0].steps_done]:
        yield (
            f"the step count is {found[ranks[0]].steps_done} on {name_ranks(ranks)}, "
            f"but {expected[0].steps_done} in {other}."
        )
    yield from _value_problems(found, expected, other, same_mesh)


def rng_problems(found: Sequence[State], saved: Sequence[Captured], step: int) -> Iterator[str]:
    """Of the generators that training draws from."""
    for name in found[0].rng:
        due = [record.states[step].rng.get(name) for record in saved]
        if any(record.states[-1].rng.get(name) != due[rank] for rank, record in enumerate(saved)):
            has = [state.rng[name] for state in found]
            if ranks := [rank for rank, state in enumerate(has) if state != due[rank]]:
                lost = f"the RNG state was not restored on {name_ranks(ranks)}: it is {name}'s generator."
                if has[ranks[0]] in due:
                    yield f"{lost} It came back as rank {due.index(has[ranks[0]])}'s. {_OWN}"
                else:
                    yield f"{lost} Save each rank's state, and restore it last."


def _value_problems(
    found: Sequence[State], expected: Sequence[State], other: str, same_mesh: bool
) -> Iterator[str]:
    for name in dict.fromkeys(name for state in expected for name in state.values):
        due = [comparable(state.values.get(name)) for state in expected]
        for rank, state in enumerate(found) if same_mesh or len(set(due)) == 1 else ():
            own, has = rank if same_mesh else 0, comparable(state.values.get(name))
            if has != due[own]:
                whose = f" It came back as rank {due.index(has)}'s. {_OWN}" if has in due else ""
                yield (
                    f"{name} is {state.values.get(name)} on rank {rank}, "
                    f"but {expected[own].values.get(name)} in {other}.{whose}"
                )


def _own_tensor_problems(key: Key, ours: list[Pieces], theirs: list[Pieces], other: str) -> Iterator[str]:
    has, due = ([_bits(pieces.get(key)) for pieces in each] for each in (ours, theirs))
    if ranks := [rank for rank in range(len(has)) if has[rank] != due[rank]]:
        whose = f" It came back as rank {due.index(has[ranks[0]])}'s. {_OWN}" if has[ranks[0]] in due else ""
        yield f"{key} differs from {other} on {name_ranks(ranks)}.{whose}"


def _bits(piece: Piece | None) -> object:
    return piece and (piece.dtype, piece.shape, piece.block, piece.box, piece.values.tobytes())


def _varying(by_rank: list[Pieces]) -> list[Key]:
    """The keys of which ranks hold the same part with different values."""
    varying = []
    for key in dict.fromkeys(key for pieces in by_rank for key in pieces if key.kind != WEIGHT):
        held = [pieces[key] for pieces in by_rank if key in pieces]
        places = {(piece.block, piece.box) for piece in held}
        if len({piece.shape for piece in held}) > 1 or len(set(map(_bits, held))) > len(places):
            varying.append(key)
    return varying


def _without_blank_state(states: Sequence[State], others: Sequence[State]) -> list[Pieces]:
    """An optimizer's state of zeros is what it would make for itself at that parameter's first gradient."""
    kept = {key.name for state in others for key in state.tensors if key.kind.startswith(STATE)}
    entries = [
        (key, piece) for state in states for key, piece in state.tensors.items() if key.kind.startswith(STATE)
    ]
    kept |= {key.name for key, piece in entries if piece.values.any()}
    return [_without(state.tensors, [key for key, _ in entries if key.name not in kept]) for state in states]


def _without(pieces: Pieces, keys: list[Key]) -> Pieces:
    return {key: piece for key, piece in pieces.items() if key not in keys}
