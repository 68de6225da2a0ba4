import pytest
from work import TESTS, reduce_on_each_axis


@pytest.mark.parametrize("copy", range(TESTS))
def test_it(ranks, copy):
    ranks.run(reduce_on_each_axis, world_size=4, backend="gloo")
