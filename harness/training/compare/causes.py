"""Why the gradients of two runs may differ, from what else their records hold of that step."""

from harness.training.update import Update

CLIPPED_BY_RANK = (
    "Look for clipping by the norm of one rank's stage, shard or experts. Sum the squared norms over those "
    "ranks, and clip by the root of that. Or look for a division that only some ranks make."
)
CLIPPED_BY_PARAMETER = (
    "Other gradients have other factors. Look for clipping by the norm of one parameter or group, where the "
    "other run clips by that of all."
)


def why_gradients_differ(first: Update, second: Update, resumed: bool) -> tuple[str, str]:
    """The cause in a few words, if one is known, and what to do about it."""
    lost = "was not restored" if resumed else "differs"
    fix = (
        "Save each rank's RNG state with the checkpoint, and restore it last."
        if resumed
        else "Seed it alike in both runs."
    )
    alike = first.facts.keys() == second.facts.keys()
    if first.total("inputs") != second.total("inputs"):
        counts = first.total("rows"), second.total("rows")
        if counts[0] != counts[1]:
            return "the inputs differ", (
                f"{first.record} read {counts[0]} samples in this step, and {second.record} {counts[1]}. "
                "Keep the samples of a step the same, over all ranks and microbatches."
            )
        if alike and (name := _rng_apart(first, second, "drawn_before")):
            return f"the inputs differ, and the RNG state {lost}", f"It is {name}'s generator. {fix}"
        return "the inputs differ", (
            "Look for a loader that does not go on from where the checkpoint left it."
            if resumed
            else "Look at the sampler, its seed, and how a batch is split among the ranks."
        )
    if alike and (name := _rng_apart(first, second, "drawn_during")):
        return f"the RNG state {lost}", f"The step draws from {name}'s generator. {fix}"
    if not alike and any(facts["drawn_during"] for facts in first.facts.values()):
        return "the model draws random numbers", (
            "What a sample draws depends on the number of ranks. Set dropout to 0 for this comparison."
        )
    return "", (
        "The weights and the inputs agree. Look at the targets, the loss and its averaging, the reduction, "
        "clipping, and the model's buffers"
        + (" and mode." if resumed else ", or for a layer that mixes samples.")
    )


def _rng_apart(first: Update, second: Update, when: str) -> str | None:
    """One that the program draws from."""
    for rank, facts in first.facts.items():
        for name in [*facts[when], *second.facts[rank][when]]:
            if facts["generators"].get(name) != second.facts[rank]["generators"].get(name):
                return str(name)
    return None


def why_scaled(ratio: float, first: Update, second: Update) -> str:
    counts = {
        "the number of ranks": (first.ranks, second.ranks),
        "the number of microbatches": (int(first.most("calls")), int(second.most("calls"))),
        "the number of backward passes over all ranks": (first.total("calls"), second.total("calls")),
    }
    for name, (before, now) in counts.items():
        for factor, how in (before / (now or 1), "once too often"), (now / (before or 1), "once too seldom"):
            if before != now and abs(factor - ratio) <= 0.02 * ratio:
                return (
                    f"{name.capitalize()} is {before} in {first.record} and {now} in {second.record}. "
                    f"Look for a loss or a gradient that is divided by it {how}."
                )
    return "Look for a loss that is scaled or averaged differently, or for clipping by another norm."
