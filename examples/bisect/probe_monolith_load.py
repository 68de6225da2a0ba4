"""A probe: which Composer stopped refusing a rank-0 load of a sharded checkpoint?"""

import pytest
from composer.utils.parallelism import FSDP2Config


def test_rank0_load_of_a_sharded_checkpoint_is_refused():
    with pytest.raises(ValueError, match="load_monolith_rank0_only"):
        FSDP2Config(load_monolith_rank0_only=True, state_dict_type="sharded")
