"""What a config says beside its mesh."""

import pytest

from harness.composer.config.trainer import batch_problem


@pytest.mark.parametrize(
    ("whole", "micro", "words"),
    [
        (6, "auto", None),
        (6, 4, None),  # llm-foundry lowers it
        ("${variables.rows}", 1, "8 does not divide among 3 ranks. 6 or 9 would."),
        (2, 1, "3 would."),
        (0, 1, "not a number above 0"),
        (6, "big", "neither auto nor a number"),
    ],
)
def test_the_batch_arithmetic_is_llm_foundrys(read, whole, micro, words):
    config = read(
        f"variables: {{rows: 8}}\nglobal_train_batch_size: {whole}\n"
        f"device_train_microbatch_size: {micro}\nfsdp_config: {{}}",
        world_size=3,
    )
    problem = batch_problem(config.trainer, 3)
    assert words in problem if words else problem is None


def test_a_torchtitan_config_is_named(refusal):
    text = '[job]\ndump_folder = "out"\n\n[parallelism]\ndata_parallel_shard_degree = -1\n'
    assert refusal(text).startswith("This is a torchtitan config, in TOML.")
