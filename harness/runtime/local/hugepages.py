"""Moves a fork server's heap onto huge pages.

Forking a rank and ending it each walk every entry of its page table. With torch imported, that is
about a third of a launch's time, and huge pages need 512 times fewer entries.
"""

import ctypes
from pathlib import Path

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # from Linux 6.1


def heap_pieces() -> list[int]:
    """Where each huge page of the heap would start. Empty where there is no /proc."""
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return []
    starts: list[int] = []
    for addresses, permissions, _, _, _, *name in map(bytes.split, mappings):
        if permissions == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            starts += range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)
    return starts


def collapse(start: int) -> None:
    """Only speed depends on this, so a kernel that refuses is no error."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
