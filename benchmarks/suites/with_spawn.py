import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from work import TESTS, reduce_on_each_axis


def rank_main(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=4)
    reduce_on_each_axis()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("copy", range(TESTS))
def test_it(tmp_path, copy):
    mp.spawn(rank_main, ((tmp_path / "store").as_uri(),), nprocs=4)
