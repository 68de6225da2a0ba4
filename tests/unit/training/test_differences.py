"""How differences between ranks' pieces are found and worded."""
# ruff: noqa: E501

import numpy as np
from expecttest import assert_expected_inline

from harness import plan_mesh
from harness.training.compare.expected import Expected, differences, likely_factors, unequal_replicas
from harness.training.keys import Key
from harness.training.pieces import Piece

PLAN, KEY = plan_mesh(6, replicate=3), Key("gradient", "bias")
WHOLE = np.array([1.0, -2.0, 3.0], np.float32)


def pieces(*by_replica):
    spans = [(0, 2), (2, 3)]
    return [
        {KEY: Piece(whole[slice(*span)], "torch.float32", (3,), (span,))}
        for whole in by_replica
        for span in spans
    ]


def report(by_rank):
    return "\n".join(
        differences(by_rank, {KEY: Expected(WHOLE, 1e-5)}, "one process", likely_factors(PLAN, 2))
    )


def test_rounding_is_no_difference():
    assert report(pieces(WHOLE, WHOLE + 1e-6, WHOLE)) == ""


def test_only_the_ranks_that_hold_the_wrong_piece_are_named():
    assert_expected_inline(
        report(pieces(WHOLE, WHOLE, WHOLE + np.float32([0, 0, 1]))),
        """the gradient of bias differs from one process on rank 5, by up to 1 (rounding explains 1e-05).""",
    )


def test_a_factor_is_named_by_everything_that_it_could_be():
    assert_expected_inline(
        report(pieces(*[WHOLE * 2] * 3)),
        """the gradient of bias differs from one process on ranks 0-5, by up to 3 (rounding explains 1e-05). It is 2 times as large, which is the shard degree and the number of microbatches.""",
    )


def test_a_nan_is_never_close():
    assert_expected_inline(
        report(pieces(WHOLE * np.nan, WHOLE, WHOLE)),
        """the gradient of bias differs from one process on ranks 0, 1, by up to inf (rounding explains 1e-05).""",
    )


def test_a_missing_tensor_is_a_difference():
    assert_expected_inline(
        report([*pieces(WHOLE, WHOLE), {}, {}]),
        """the gradient of bias is missing on ranks 4, 5, but one process has it.""",
    )


def test_replicas_must_agree_to_the_last_bit():
    by_rank = pieces(WHOLE, WHOLE, np.nextafter(WHOLE, 9))
    assert_expected_inline(
        "\n".join(unequal_replicas(by_rank, PLAN)),
        """replicas of the gradient of bias differ by up to 2.38e-07: ranks 4, 5 against ranks 0, 1.""",
    )
