"""What a revision's files say about it: its import packages, and the torch that it asks for."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# These belong to the probe or the build. A revision's own tests must never replace the user's.
_NOT_THE_PRODUCT = re.compile(
    r"tests?|testing|test_.*|.*_tests?|conftest|docs?|examples?|benchmarks?|scripts|bin|"
    r"setup|noxfile|sitecustomize|__.*__"
)
_MODULE_SUFFIXES = (".py", ".so")
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_DEPENDENCY_LIST = re.compile(r"\b(install_requires|dependencies)\s*=")
_TORCH_PIN = re.compile(r"""(?m)^[^#\n]*?(?<![\w.-])torch\s*((?:[<>=!~]=?=?\s*\d[\w.*+]*\s*,?\s*)+)""")


def import_name(package: str) -> str:
    return "composer" if package == "mosaicml" else package.replace("-", "_")


def find_packages(files: Iterable[str], folders: Sequence[str], named: Sequence[str] = ()) -> dict[str, str]:
    """Map each import name to the first of `folders` that holds it. Given `named`, look only for those."""
    modules = [PurePosixPath(file) for file in files if file.endswith(_MODULE_SUFFIXES)]
    regular: dict[str, str] = {}
    namespaces: dict[str, str] = {}
    for folder in folders:
        for module in modules:
            if not module.is_relative_to(folder):
                continue
            first, *rest = module.relative_to(folder).parts
            name = first if rest else first.partition(".")[0]
            if name in named if named else _may_be_the_product(name):
                if rest in ([], ["__init__.py"]):
                    regular.setdefault(name, folder)
                elif str(PurePosixPath(folder, name)) not in folders:
                    namespaces.setdefault(name, folder)
    # Any folder of scripts looks like a namespace package, so those count only where there is nothing else.
    return namespaces | regular if named or not regular else regular


def _may_be_the_product(name: str) -> bool:
    return (
        name.isidentifier() and name not in sys.stdlib_module_names and not _NOT_THE_PRODUCT.fullmatch(name)
    )


def torch_pin_in_source(folder: Path) -> str | None:
    """Read the build files as text. To run an old setup.py would be slow and would often fail."""
    for name in _BUILD_FILES:
        if (folder / name).is_file():
            text = (folder / name).read_text(errors="replace")
            start = _DEPENDENCY_LIST.search(text)
            if start or name == "requirements.txt":
                found = _TORCH_PIN.search(text[start.end() :] if start else text)
                pin = found and torch_pin(["torch" + "".join(found[1].split()).rstrip(",")])
                if pin:
                    return pin
    return None


def torch_pin(requirements: Iterable[str]) -> str | None:
    for text in requirements:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if requirement.name.lower() == "torch" and requirement.specifier and applies:
            return ",".join(sorted(map(str, requirement.specifier), reverse=True))
    return None


def excludes(pin: str | None, torch: str | None) -> bool:
    if pin is None or torch is None:
        return False
    try:
        return not SpecifierSet(pin).contains(Version(torch), prereleases=True)
    except InvalidVersion:
        return False
