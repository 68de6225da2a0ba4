"""How differences between ranks' pieces are found and worded."""
# ruff: noqa: E501

import numpy as np
from expecttest import assert_expected_inline

from harness.training.checks.captured import Captured, Noted
from harness.training.compare.factors import name_factor
from harness.training.compare.measure import length
from harness.training.compare.pair import Pair
from harness.training.keys import Key
from harness.training.pieces import Piece
from harness.training.snapshot import Snapshot
from harness.training.update import Update

KEY = Key("gradient", "bias")
WHOLE = np.array([1.0, -2.0, 3.0], np.float32)


def pieces(*by_replica):
    spans = [(0, 2), (2, 3)]
    return [
        {KEY: Piece(whole[slice(*span)], "torch.float32", (3,), (span,))}
        for whole in by_replica
        for span in spans
    ]


def put_together(by_rank, name=""):
    noted = [[Noted(Snapshot(1, 0, (), {}, {}, []), each, {}, set())] for each in by_rank]
    return Captured(noted).after(0, name)


def pair(by_rank):
    return Pair(Update("one process", {KEY: WHOLE}), put_together(by_rank))


def report(by_rank):
    return pair(by_rank).difference(KEY, 1e-5)


def test_rounding_is_no_difference():
    assert report(pieces(WHOLE, WHOLE + 1e-6, WHOLE)) is None


def test_only_the_ranks_that_hold_the_wrong_piece_are_named():
    assert_expected_inline(
        report(pieces(WHOLE, WHOLE, WHOLE + np.float32([0, 0, 1]))),
        """the gradient of bias differs from one process on rank 5, by up to 1 (rounding explains 1e-05).""",
    )


def test_a_factor_is_named_by_everything_that_it_could_be():
    assert_expected_inline(
        name_factor(
            WHOLE * 2, WHOLE, 1e-5, {"the world size": 6, "the shard degree": 2, "the microbatches": 2}
        ),
        """ It is 2 times as large, which is the shard degree and the microbatches.""",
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


def test_with_no_allowance_the_last_bit_counts():
    assert pair(pieces(WHOLE, WHOLE, np.nextafter(WHOLE, 9))).ranks_beyond(KEY, 0) == [4, 5]


def test_a_norm_that_no_one_piece_reaches_is_laid_to_those_with_more_than_their_share():
    a, b = put_together(pieces(WHOLE), "a"), put_together(pieces(WHOLE + np.float32([0, 0.5, 1])), "b")
    assert_expected_inline(
        Pair(a, b, length).difference(KEY, 1.1),
        """the gradient of bias differs from a on rank 1 of b, by 1.12 (rounding explains 1.1). It has norm 3.74166 in a and 4.38748 in b.""",
    )


def counts(name, *by_rank):
    key = Key("buffer", "tokens")
    return put_together([{key: Piece(np.array(each), "torch.int64", (), ())} for each in by_rank], name), key


def test_a_rank_that_only_the_first_run_has_is_named_as_its_own():
    (a, key), (b, _) = counts("a", 3, 1), counts("b", 3)
    assert Pair(a, b).difference(key, 0) == "the buffer tokens is 1 on rank 1 of a, but 3 in b."


def test_large_integers_differ_by_their_last_digit():
    (a, key), (b, _) = counts("a", 2**60 + 1), counts("", 2**60, 2**60)
    assert (
        Pair(a, b).difference(key, 0) == f"the buffer tokens is {2**60} on ranks 0, 1, but {2**60 + 1} in a."
    )
