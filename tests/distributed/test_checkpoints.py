"""Each subject's checkpoints bring a run back bit for bit, and a damaged one gives an error."""

import re
from itertools import product

import pytest

from harness import plan_mesh
from harness.composer.subjects import toy
from harness.training.checks.checkpoints import check_resumes, saved_run
from harness.training.checks.damage import check_damaged_file, check_killed_save
from tests.support.subjects import configured

KINDS = {
    "sharded": {"state_dict_type": "sharded"},
    "async": {"state_dict_type": "sharded", "async_save": True},
    "full": {"state_dict_type": "full"},
    "rank0": {"state_dict_type": "full", "load_monolith_rank0_only": True},
}
PLANS = {
    "one": plan_mesh(1),
    "flat2": plan_mesh(2),
    "flat4": plan_mesh(4),
    "2x2": plan_mesh(4, 2),
    "2x4": plan_mesh(8, 2),
    "4x2": plan_mesh(8, 4),
    "strided": plan_mesh(4, grid=[[1, 3], [0, 2]]),
    "tp": plan_mesh(8, 2, 2, 2),
}
COVERING = [
    ("sharded", "adamw", "flat2", ("one",)),
    ("full", "sgd", "flat2", ()),
    ("rank0", "adamw", "flat2", ()),
    ("sharded", "adamw", "2x4", ("4x2", "flat4", "one")),
    ("sharded", "sgd", "strided", ()),
    ("sharded", "adamw", "tp", ("flat2",)),
    ("async", "adamw", "2x2", ("flat2",)),
    ("full", "adamw", "2x2", ("one",)),
    ("rank0", "adamw", "2x2", ("flat2",)),
]
EVERYTHING = [
    (kind, optimizer, source, ("4x2", "flat4", "one", *(["tp"] * (kind != "rank0"))))
    for kind, optimizer, source in product(KINDS, ["adamw", "sgd"], ["2x4", "strided", "tp"])
    if (kind, source) != ("rank0", "tp")  # Composer refuses this pair, and says so
]


def case(kind, optimizer, source, targets):
    if source == "flat2":
        marks = [pytest.mark.known_fault("rank-0 load")] if kind == "rank0" else []
    else:
        marks = [pytest.mark.known_fault("tp optimizer" if source == "tp" else "ignored layout")]
    marks += [pytest.mark.subjects("reference")] if kind == "async" else []
    marks += [] if (kind, optimizer, source, targets) in COVERING else [pytest.mark.full_matrix]
    marks += [pytest.mark.costly] if source in ("2x4", "strided", "tp") or kind == "async" else []
    plans = [PLANS[name] for name in dict.fromkeys([source, *targets])]
    name = f"{kind}-{optimizer}-{source}-to-{'+'.join(['itself', *targets])}"
    return pytest.param(kind, getattr(toy, optimizer), plans, id=name, marks=marks)


@pytest.mark.parametrize(("kind", "optimizer", "plans"), [case(*row) for row in COVERING + EVERYTHING])
def test_it_resumes_in_new_ranks(subject, kind, optimizer, plans):
    workload = toy.workload(*plans, steps=2, optimizer=optimizer)
    with saved_run(configured(subject, **KINDS[kind]), plans[0], workload) as saved:
        for plan in plans:
            check_resumes(saved, plan)


@pytest.mark.parametrize(
    "kind",
    [
        "sharded",
        pytest.param("async", marks=[pytest.mark.subjects("reference"), pytest.mark.full_matrix]),
        pytest.param("full", marks=pytest.mark.costly),
        pytest.param("rank0", marks=pytest.mark.known_fault("unreadable monolith")),
    ],
)
def test_damage_gives_an_error_and_spares_the_previous_checkpoint(subject, kind):
    plan = PLANS["flat2"]
    with saved_run(configured(subject, **KINDS[kind]), plan, toy.workload(plan, steps=2)) as saved:
        errors = [check_damaged_file(saved, "truncated"), check_damaged_file(saved, "missing")]
        errors.append(check_killed_save(saved))
    assert all(errors)
    if getattr(subject, "patched", True):  # stock Composer passes on torch's errors, which name no file
        assert all(re.search(r"checkpoint \S+step-\d", error) for error in errors), errors
