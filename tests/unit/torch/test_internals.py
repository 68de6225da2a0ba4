"""torch's internals are used in `harness/_torch/` alone, and a torch that lacks one fails here by name."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

import harness
from harness._torch.patches import REGISTRY

ROOT = Path(harness.__file__).parent
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}
INSIDE = [path for path in SOURCES if path.is_relative_to(ROOT / "_torch")]
OUTSIDE = [path for path in SOURCES if path not in INSIDE]
OF_PYTHON = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace", "_shutdown"}
OF_PYTHON |= {"_bootstrap", "_exit_function", "_initializing", "_registry", "_target"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@functools.cache
def own_names():
    names = set()
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and root(node) == "self":
            names.add(node.attr)
    return names


@functools.cache
def names_in_torch():
    """The private words of torch's Python sources and stubs."""
    files = (file for file in Path(torch.__file__).parent.rglob("*.py*") if file.suffix in (".py", ".pyi"))
    return {word for file in files for word in re.findall(r"\b_\w+", file.read_text(errors="replace"))}


def root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def uses_of_internals(tree):
    """(line, name) of each private name, version check and monkeypatch."""
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if next(filter(None, path)) == "torch":
                    imported.add(alias.asname or alias.name.partition(".")[0])
                    yield from ((node.lineno, part) for part in path if is_private(part))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            holder, name, changes = node.value, node.attr, not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            holder, name = node.args[0], str(getattr(node.args[1], "value", ""))
            changes = node.func.id == "setattr"
        else:
            if isinstance(node, ast.Compare) and "torch.__version__" in ast.unparse(node):
                yield node.lineno, "a version check"
            continue
        if root(holder) in imported:
            is_setting = ast.unparse(holder).startswith("torch.backends")
            if changes and not is_setting:
                yield node.lineno, f"a patch of {name}"
            elif is_private(name):
                yield node.lineno, name
        elif is_private(name) and name not in own_names() | OF_PYTHON and name in names_in_torch():
            yield node.lineno, name


@pytest.mark.parametrize("folder", sorted({path.relative_to(ROOT).parts[0] for path in OUTSIDE}))
def test_internals_stay_in_one_folder(folder):
    found = [
        f"{path.relative_to(ROOT)}:{line} {name}"
        for path in OUTSIDE
        if path.relative_to(ROOT).parts[0] == folder
        for line, name in uses_of_internals(SOURCES[path])
    ]
    assert not found, "\n".join(["Move these to harness/_torch/:", *found])


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch._C.Stream",
        "from torch.distributed._tensor import Shard",
        "import torch.distributed as dist; dist.barrier = print",
        "import torch; setattr(torch.cuda, name, print)",
        "import torch; torch.__version__ >= '2.8'",
        "weight._local_tensor",
        "getattr(weight, '_local_tensor', None)",
    ],
)
def test_each_kind_of_use_is_seen(code):
    assert list(uses_of_internals(ast.parse(code)))


@pytest.mark.parametrize("patch", [patch for patch in REGISTRY if patch.applies], ids=lambda p: p.target)
def test_the_target_of_a_patch_exists(patch):
    owner, name = patch.locate()
    if name.startswith("_dump_nccl") and not torch.distributed.is_nccl_available():
        pytest.skip("only a torch with NCCL has a trace of it")
    # A CPU build lacks some of CUDA's native names, but its sources still call them.
    assert hasattr(owner, name) or (owner is torch._C and name in names_in_torch()), patch.reason


@pytest.mark.parametrize("path", INSIDE, ids=lambda path: str(path.relative_to(ROOT)))
def test_private_names_exist(path):
    """A name that only some versions have is probed with `hasattr`, or `getattr` and a default."""
    tree = SOURCES[path]
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    probed = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    holders = torch._C, torch._C._distributed_c10d, torch.Tensor, torch.distributed.ProcessGroup
    native = {name for holder in holders for name in dir(holder)}
    assert not set(filter(is_private, used)) - probed - own_names() - OF_PYTHON - native - names_in_torch()
