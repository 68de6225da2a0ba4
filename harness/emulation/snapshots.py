"""The allocator's state and history, in the format that torch's memory viewer opens."""

import functools
from typing import Any

from harness.emulation import devices
from harness.emulation.runtime import Line, native

_STATES = "inactive", "active_allocated", "active_pending_free"  # as `Chunk::State`


def record(length: int, clear: bool) -> None:
    for device in range(devices.count):
        native.allocator(device).record(length, clear)


@functools.lru_cache(maxsize=4096)
def _frames(site: Any) -> list[dict[str, Any]]:
    frames = reversed(Line(*site).frames) if site else ()
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames]


def _segments(device: int) -> list[dict[str, Any]]:
    """Chunks that touch are one segment."""
    sites = {address: site for site, address, *_ in native.blocks(device)}
    found: list[dict[str, Any]] = []
    for address, size, requested, state, stream, is_small, is_expandable, pool in native.chunks(device):
        if not found or found[-1]["address"] + found[-1]["total_size"] != address:
            sizes = dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), 0)
            kind = {"segment_type": "small" if is_small else "large", "is_expandable": is_expandable}
            place = {"device": device, "address": address, "stream": stream, "segment_pool_id": (0, pool)}
            found.append(sizes | kind | place | {"frames": [], "blocks": []})
        segment, requested = found[-1], requested if state else 0
        segment["total_size"] += size
        segment["allocated_size"] += size if state == 1 else 0
        segment["active_size"] += size if state else 0
        segment["requested_size"] += requested
        block = {"address": address, "size": size, "requested_size": requested, "state": _STATES[state]}
        segment["blocks"].append(block | {"frames": _frames(sites.get(address))})
    return found


def _history(device: int) -> list[dict[str, Any]]:
    return [
        {
            "action": action,
            "addr": at,
            "size": size,
            "stream": stream,
            "time_us": turn,
            "frames": _frames(site),
        }
        | ({"device_free": devices.memory_info(device)[0]} if action == "oom" else {})
        for turn, (action, at, size, stream, site) in enumerate(native.trace(device))
    ]


def take() -> dict[str, Any]:
    return {
        "segments": [segment for device in devices.first_uses for segment in _segments(device)],
        "device_traces": [_history(device) for device in range(len(devices.visible()))],
        "external_annotations": [],
    }
