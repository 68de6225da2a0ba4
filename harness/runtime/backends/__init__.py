"""What the ranks run on. A backend is one file, named in `_BACKENDS`. Importing them imports no torch."""

from pkgutil import resolve_name

from harness.runtime.backends.protocol import Backend

_BACKENDS = {
    "gloo": "harness.runtime.backends.gloo:Gloo",
    "nccl": "harness.runtime.backends.nccl:Nccl",
    "emulated": "harness.runtime.backends.emulated:Emulated",
}
NAMES = tuple(_BACKENDS)


def named(name: str) -> Backend:
    backend: Backend = resolve_name(_BACKENDS[name])()
    return backend
