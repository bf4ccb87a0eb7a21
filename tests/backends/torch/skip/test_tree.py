"""The vote reaches every rank, and its cost grows with the logarithm of their number."""

import math
import random

import pytest

from benchmarks.votes import hold
from safeops._backends.torch.training.skip.tree import GRADIENT, INPUT, Ballot


@pytest.mark.parametrize("size", [2, 3, 7, 8, 64])
def test_a_clean_vote_is_cheap(size):
    verdicts, ranks = hold(size, {})
    assert verdicts == [None] * size
    assert max(rank.messages for rank in ranks) <= 6
    assert max(rank.hops for rank in ranks) <= 2 * math.log2(size)


@pytest.mark.parametrize("size", [2, 5, 33])
def test_every_rank_gets_the_lowest_rank_s_bad_input_before_any_bad_gradient(size):
    pick = random.Random(size)
    ballots = {rank: Ballot(GRADIENT, rank, "gradient") for rank in range(size)}
    faulty = pick.sample(range(size), 2)
    ballots.update({rank: Ballot(INPUT, rank, "input") for rank in faulty})
    assert hold(size, ballots)[0] == [ballots[min(faulty)]] * size
    assert hold(size, {size - 1: ballots[size - 1]})[0] == [ballots[size - 1]] * size
