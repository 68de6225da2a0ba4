"""A plan as text: the grid of ranks and each axis's groups, abridged when large."""

from collections.abc import Sequence

from harness._util.wording import counted
from harness.mesh.plan import SHORT_NAME, MeshPlan

_GAP = "..."
_WIDTH = 78


def draw(plan: MeshPlan) -> str:
    return "\n".join([*_grid(plan), "", *_groups(plan)])


def _shown(count: int, limit: int) -> Sequence[int | None]:
    """The indices to print, with None in place of those left out."""
    return range(count) if count <= limit else [*range(limit - 2), None, count - 1]


def _grid(plan: MeshPlan) -> list[str]:
    """The last axis runs across, and the others run down."""
    *down, across = plan.names
    rows: list[tuple[str, int | None]] = [("", 0)]  # each row's label, and which group of `across` it is
    for axis, size in zip(down, plan.shape, strict=False):
        parents, rows = rows, []
        for label, parent in parents:
            if parent is None:
                rows.append((label, None))
                continue
            for index in _shown(size, 8 if len(down) == 1 else 4):
                if index is None:
                    rows.append((f"{label}{_GAP}", None))
                else:
                    rows.append((f"{label}{SHORT_NAME[axis]} {index}  ", parent * size + index))

    columns = _shown(plan.shape[-1], 8)
    table = [(SHORT_NAME[across], [_GAP if column is None else str(column) for column in columns])]
    for label, row in rows:
        ranks = [] if row is None else plan.group(across, row)
        cells = [_GAP if column is None else str(ranks[column]) for column in columns] if ranks else []
        table.append((label.strip() or "rank", cells))

    margin = max(len(label) for label, _ in table)
    width = max(len(cell) for _, cells in table for cell in cells) + 2
    header, *body = [(label, "".join(cell.rjust(width) for cell in cells)) for label, cells in table]
    return [
        f"  {header[0]:>{margin}}  {header[1]}",
        f"  {'':{margin}} +{'-' * len(header[1])}",
        *(f"  {label:{margin}} |{cells}" for label, cells in body),
    ]


def _groups(plan: MeshPlan) -> list[str]:
    lines = []
    for axis, size in zip(plan.names, plan.shape, strict=True):
        count = plan.world_size // size
        groups = [_GAP if index is None else _group(plan.group(axis, index)) for index in _shown(count, 8)]
        lines.append(f"{axis}: {counted(count, 'group')} of {size}")
        per_line = max(1, _WIDTH // (max(map(len, groups)) + 1))
        lines += ["  " + " ".join(groups[at : at + per_line]) for at in range(0, len(groups), per_line)]
    return lines


def _group(ranks: list[int]) -> str:
    return f"[{', '.join(_GAP if index is None else str(ranks[index]) for index in _shown(len(ranks), 8))}]"
