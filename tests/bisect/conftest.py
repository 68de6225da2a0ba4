import pytest

from tests.bisect.toys import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
