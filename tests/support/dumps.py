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


class Recorder:
    """One rank's Flight Recorder, with the counters and the batches of ProcessGroupNCCL."""

    def __init__(self, rank, groups):
        """`groups` has the members of each, the world first."""
        self.rank, self.groups, self.entries = rank, groups, []
        self.own = [number for number, members in enumerate(groups) if rank in members]
        self.counts = {number: {"collective_seq_id": 0, "p2p_seq_id": 0} for number in self.own}
        self.statuses = {number: {"enqueued": -1, "completed": -1} for number in self.own}

    def _add(self, group, title, size, done, is_p2p):
        made = entry(len(self.entries), ("0", "default_pg"), 0, title, size, 10 + group, done)
        named = {"pg_id": self.own.index(group), "process_group": (str(group), self._description(group))}
        self.entries.append(made | named | self.counts[group] | {"is_p2p": is_p2p})

    def _description(self, group):
        return f"group_{group}" if group else "default_pg"

    def _count(self, group, counter, done):
        self.counts[group][counter] += 1
        self.statuses[group] |= dict.fromkeys(
            ["enqueued", "completed"] if done else ["enqueued"], self.counts[group][counter]
        )

    def collective(self, group, op="all_reduce", size=4, done=True):
        self._count(group, "collective_seq_id", done)
        self._add(group, op, size, done, is_p2p=False)

    def messages(self, group, parts, batched=False, done=True):
        """Each part is "send" or "recv", the peer and the size."""
        self._count(group, "p2p_seq_id", done)
        place = self.groups[group].index
        for op, peer, size in parts:
            title = f"{op} {place(self.rank)}{'->' if op == 'send' else '<-'}{place(peer)}"
            self._add(group, title, size, done and not batched, is_p2p=True)
            if batched:
                maker = {"name": "batch_isend_irecv", "filename": f"{_TORCH}/distributed_c10d.py", "line": 1}
                self.entries[-1]["frames"] = [maker, *self.entries[-1]["frames"]]
        if batched:
            self._add(group, "coalesced", 0, done, is_p2p=True)

    def dump(self, only_active=False, ring=2000):
        config = {
            str(number): {"name": str(number), "desc": self._description(number), "ranks": str(members)}
            for number, members in enumerate(self.groups)
            if number in self.own
        }
        status = {
            str(self.own.index(number)): {f"last_{key}_collective": str(value) for key, value in each.items()}
            for number, each in self.statuses.items()
            if each["enqueued"] > 0
        }
        kept = [each for each in self.entries[-ring:] if not (only_active and each["state"] == "completed")]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}
