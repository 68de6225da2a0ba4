from torch.testing._internal import common_distributed
from work import reduce_on_each_axis, with_tests


@with_tests(lambda case: reduce_on_each_axis())
class TestIt(common_distributed.MultiProcContinuousTest):
    world_size = 4

    @classmethod
    def backend_str(cls):
        return "gloo"
