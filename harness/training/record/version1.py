"""Reads the names and facts of a record of version 1 as version 2 would have written them."""

from collections import defaultdict
from typing import Any

from harness.training.keys import PREFIX

_UNCOUNTED = 2**32  # values that pass through non-smooth activations


class Names:
    """Version 1 put a prefix on every model but the first. Version 2 does so only if names clash."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}  # of each plain name, the prefix that had it first

    def renew(self, names: list[str]) -> dict[str, str]:
        models = defaultdict(list)
        for name in names:
            plain = PREFIX.sub("", name)
            models[name.removesuffix(plain)].append(plain)
        renewed: dict[str, str] = {}
        for prefix, plains in models.items():
            owners = {self._owners.setdefault(plain, prefix) for plain in plains}
            kept = "" if owners == {prefix} and prefix.startswith("model") else prefix
            renewed |= {prefix + plain: kept + plain for plain in plains}
        return renewed


def renew_facts(facts: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """It knew one precision for all gradients, and only whether some activation was non-smooth."""
    groups = {names.get(name, name): group for name, group in facts["groups"].items()}
    return facts | {
        "groups": groups,
        "epsilons": dict.fromkeys(groups, facts["epsilon"]),
        "non_smooth": [],
        "switches": _UNCOUNTED if facts["kinks"] else 0,
    }
