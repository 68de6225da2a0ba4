"""The cards that `--gpu-model` can name, and what CUDA and NCCL keep on them beside torch's allocator."""

from typing import NamedTuple

MIB = 2**20
# docs/memory.md says where these three come from.
_CONTEXT_PER_MULTIPROCESSOR = 4 * MIB
_KERNELS = 150 * MIB
COMMUNICATOR = 512 * MIB


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gibibytes: float  # what torch calls its total capacity, which is less than nvidia-smi shows

    @property
    def memory(self) -> int:
        return int(self.gibibytes * 1024) * MIB

    @property
    def context(self) -> int:
        return self.multiprocessors * _CONTEXT_PER_MULTIPROCESSOR + _KERNELS


UNNAMED = Model("Emulated GPU", (8, 0), 108, 80)
MODELS = {
    "T4": Model("Tesla T4", (7, 5), 40, 14.56),
    "V100-16GB": Model("Tesla V100-SXM2-16GB", (7, 0), 80, 15.77),
    "V100-32GB": Model("Tesla V100-SXM2-32GB", (7, 0), 80, 31.73),
    "A10G": Model("NVIDIA A10G", (8, 6), 80, 21.98),
    "A100-40GB": Model("NVIDIA A100-SXM4-40GB", (8, 0), 108, 39.38),
    "A100-80GB": Model("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79.14),
    "RTX-3090": Model("NVIDIA GeForce RTX 3090", (8, 6), 82, 23.56),
    "RTX-4090": Model("NVIDIA GeForce RTX 4090", (8, 9), 128, 23.52),
    "L4": Model("NVIDIA L4", (8, 9), 58, 21.95),
    "L40S": Model("NVIDIA L40S", (8, 9), 142, 44.39),
    "H100": Model("NVIDIA H100 80GB HBM3", (9, 0), 132, 79.18),
    "H200": Model("NVIDIA H200", (9, 0), 132, 139.8),
    "B200": Model("NVIDIA B200", (10, 0), 148, 178.35),
}
