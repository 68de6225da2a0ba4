import pytest
from work import TESTS, reduce_on_each_axis


@pytest.mark.world_size(4, backend="gloo")
@pytest.mark.parametrize("copy", range(TESTS))
def test_it(copy):
    reduce_on_each_axis()
