"""Names for the tensors and settings of a step, which no wrapper or sharding changes."""

import re
from typing import Any, NamedTuple

Settings = list[dict[str, Any]]  # of each of an optimizer's groups

WEIGHT, GRADIENT, UPDATED, STATE = "weight", "gradient", "updated weight", "optimizer state "
BUFFER, CLIPPED = "buffer", "clipped gradient"
OUTSIDE = "weight of a copy"  # such as an EMA
WORKING = "model's copy"  # where the optimizer holds a master copy or a partition
ROUNDED = "rounded master copy"  # in bfloat16, to tell whether the model's copy had to change

PREFIX = re.compile(r"^(model|optimizer)\d+\.")  # sets a name apart from that of an earlier model


class Key(NamedTuple):
    kind: str
    """One of the above, where a state's ends in its entry's name."""
    name: str

    def is_of(self, kind: str) -> bool:
        return self.kind.startswith(STATE) if kind == STATE else self.kind == kind

    def __str__(self) -> str:
        if not self.name:
            return f"the {self.kind}"
        if self.kind == OUTSIDE:
            return f"the copy of {self.name} that no optimizer holds"
        return f"the {self.kind} {'' if self.kind in (WEIGHT, UPDATED, BUFFER) else 'of '}{self.name}"


LOSS, NORM = Key("mean loss", ""), Key("gradient norm", "")


def name_setting(name: str) -> str:
    return "the learning rate" if name == "lr" else f"the optimizer's {name}"


def comparable(value: object) -> str:
    """Of a setting. 1 is 1.0, and a NaN is itself."""
    return repr(float(value) if type(value) is int and abs(value) < 2**53 else value)
