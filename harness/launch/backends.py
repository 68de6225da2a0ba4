"""Which backend a run gets and where its ranks go. Pure functions, so they are tested without a GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.errors import BackendUnavailable, WrongHardware


class Gpus(NamedTuple):
    """What a look at the machine found."""

    usable: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    model: str = ""
    versions: str = ""
    problem: str | None = None  # why an NVIDIA device that is there cannot be used


class Placement(NamedTuple):
    backend: str
    gpus: int = 0  # how many it takes
    fell_back: bool = False  # to gloo, for want of GPUs


def require_working(requested: str, gpus: Gpus, strict: bool = False) -> None:
    """A broken GPU runner must not go green on gloo. `strict` extends that to `auto`."""
    if requested == "nccl" and not gpus.usable:
        raise BackendUnavailable(
            f"nccl was asked for, but there is no usable GPU: {gpus.problem or 'none is visible'}"
        )
    if requested == "auto" and strict and gpus.problem:
        raise BackendUnavailable(
            f"this machine has an NVIDIA device that torch cannot use: {gpus.problem}. "
            "Mend that, or pass --ranks-backend=gloo."
        )


def place(requested: str, world_size: int, gpus: Gpus, share_gpu: bool = False) -> Placement:
    require_working(requested, gpus)
    count = len(gpus.usable)
    if requested == "gloo" or count == 0:
        return Placement("gloo")
    if world_size <= count or share_gpu:
        return Placement("nccl", min(world_size, count))
    if requested == "nccl":
        raise WrongHardware(f"needs {world_size} GPUs, and this machine has {count}")
    return Placement("gloo", fell_back=True)


def visible(setting: str | None, count: int) -> tuple[str, ...]:
    """Names for the `count` devices that torch sees under this CUDA_VISIBLE_DEVICES."""
    names = [str(index) for index in range(count)] if setting is None else setting.split(",")
    return tuple(name.strip() for name in names[:count])


def rank_environment(
    rank: int, world_size: int, port: int, devices: Sequence[str], inherited: Mapping[str, str], loopback: str
) -> dict[str, str]:
    """torchrun's variables, Composer's NODE_RANK, and what keeps the run on loopback and on its GPUs."""
    shared = 0 < len(devices) < world_size
    # NCCL refuses two ranks of one host on one GPU, so ranks that share each pose as a node.
    node, nodes, local_rank = (rank, world_size, 0) if shared else (0, 1, rank)
    settings: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": world_size // nodes,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "NODE_RANK": node,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"mesh-harness-{port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # env:// then joins the store that is already there
        "OMP_NUM_THREADS": inherited.get("OMP_NUM_THREADS", 1),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if shared:
        settings |= {
            "CUDA_VISIBLE_DEVICES": devices[rank % len(devices)],
            "NCCL_HOSTID": f"mesh-harness-{rank}",
        }
    elif devices:
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return {name: str(value) for name, value in settings.items()}


def describe(requested: str, gpus: Gpus) -> str:
    if requested == "gloo":
        return "gloo on the CPU, as asked"
    if gpus.usable:
        return (
            f"NCCL on {len(gpus.usable)} x {gpus.model} (devices {', '.join(gpus.usable)}; {gpus.versions})"
        )
    why = f"the NVIDIA device is unusable: {gpus.problem}" if gpus.problem else "no GPU is visible"
    return f"gloo on the CPU, because {why}"
