"""What the ranks run on. A backend is one file, named in `_BACKENDS`. Importing them imports no torch."""

from pkgutil import resolve_name

from harness.backends.protocol import Backend

_BACKENDS = {
    "gloo": "harness.backends.gloo:Gloo",
    "nccl": "harness.backends.nccl:Nccl",
    "emulated": "harness.backends.emulated:Emulated",
}
NAMES = tuple(_BACKENDS)


def named(name: str) -> Backend:
    backend: Backend = resolve_name(_BACKENDS[name])()
    return backend
