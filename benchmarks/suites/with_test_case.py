import torch.distributed as dist
from torch.testing._internal import common_distributed
from work import reduce_on_each_axis, with_tests


def on_a_new_group(case):
    dist.init_process_group("gloo", init_method=f"file://{case.file_name}", rank=case.rank, world_size=4)
    reduce_on_each_axis()
    dist.barrier()
    dist.destroy_process_group()


@with_tests(on_a_new_group)
class TestIt(common_distributed.MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()
