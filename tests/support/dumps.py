"""Made-up dumps of an HSDP job, as NCCL's Flight Recorder writes them."""

import functools
import json
import pickle

SHARD = 8
_TORCH = "/opt/env/lib/python3.12/site-packages/torch/distributed"


@functools.cache
def _frames(op, line):
    inner = [
        {"name": op, "filename": f"{_TORCH}/distributed_c10d.py", "line": 3000 + depth} for depth in range(8)
    ]
    return [*inner, {"name": "step", "filename": "/job/train.py", "line": line}]


def entry(number, group, position, op="all_reduce", size=4, line=10, done=True):
    return {
        "frames": _frames(op, line),
        "record_id": number,
        "pg_id": ["default_pg", "mesh_shard", "mesh_replicate"].index(group[1]),
        "process_group": group,
        "thread_name": "python",
        "thread_id": "1",
        "collective_seq_id": position,
        "p2p_seq_id": 0,
        "op_id": position,
        "profiling_name": f"nccl:{op}",
        "time_created_ns": number,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size * SHARD if "gather" in op else size]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": number if done else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def hsdp(rank, size, calls, culprit=None):
    """After `calls` that finish, the culprit's shard group waits for it, and the others for those ranks."""
    row, column = divmod(rank, SHARD)
    world, shard, across = ("0", "default_pg"), (f"s{row}", "mesh_shard"), (f"r{column}", "mesh_replicate")
    members = {
        world: range(size),
        shard: range(row * SHARD, (row + 1) * SHARD),
        across: range(column, size, SHARD),
    }
    step = [(shard, "_all_gather_base", 10), (across, "all_reduce", 20), (world, "all_reduce", 30)]
    whole = calls - calls % 3
    more = 0 if culprit in (None, rank) else 1 if culprit // SHARD == row else 2
    entries = []
    for number in range(whole + more):
        group, op, line = step[number % 3]
        done = not more or number < whole + more - 1
        entries.append(entry(number, group, number // 3 + 1, op, line=line, done=done))
    config = {
        name: {"name": name, "desc": desc, "ranks": str(list(ranks))}
        for (name, desc), ranks in members.items()
    }
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}


def write(folder, dumps, suffix=""):
    folder.mkdir(exist_ok=True)
    for rank, dump in dumps:
        data = json.dumps(dump).encode() if suffix == ".json" else pickle.dumps(dump, protocol=2)
        (folder / f"nccl_trace_rank_{rank}{suffix}").write_bytes(data)
    return folder
