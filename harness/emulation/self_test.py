"""The emulation leans on torch's internals, so each build is tried before it is used."""

import torch
import torch.distributed as dist

from harness.emulation import process
from harness.emulation.runtime import Access, Listener


class _Races(Listener):
    count = 0

    def race(self, earlier: Access, later: Access) -> None:
        self.count += 1


def _expect(what: str, holds: object) -> None:
    if not holds:
        raise SystemExit(f"On torch {torch.__version__}, it is not true that {what}.")


def main() -> None:
    process.install()
    process.configure(2, races := _Races())
    _expect("torch.accelerator counts the GPUs", torch.accelerator.device_count() == 2)
    weight = torch.arange(4.0, device="cuda:1", requires_grad=True)
    weight.square().sum().backward()
    _expect("autograd works", weight.grad is not None and weight.grad.tolist() == [0, 2, 4, 6])
    _expect("a tensor stays on its GPU", (weight + 1).device == torch.device("cuda", 1))
    _expect("memory is counted", torch.cuda.memory_allocated(1) == 1024)
    _expect(
        "pinned memory is known", torch.ones(2).pin_memory()[1:].is_pinned() and not torch.ones(2).is_pinned()
    )
    draws = [(torch.manual_seed(1), torch.rand(4, device="cuda").tolist())[1] for _ in range(2)]
    _expect(
        "a seed gives the same numbers again", draws[0] == draws[1] != torch.rand(4, device="cuda").tolist()
    )

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(total := torch.ones(2, device="cuda"))
    _expect("a collective works, and is no race", total.tolist() == [1, 1] and not races.count)
    work = dist.all_reduce(total, async_op=True)
    total.neg()
    _expect("a missing wait is seen", races.count == 1 and work is not None and work.wait())
    dist.destroy_process_group()
