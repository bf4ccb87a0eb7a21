"""Random valid programs give stock's bytes in each kind of program, and report nothing."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.ways import each_way, exactly

pytestmark = ways.rewritten
N = 4


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def shared(chances, i):
    """Three gradients meet here, so the order in which they are added shows in the bytes."""
    return chances.exp().sin() * F.binary_cross_entropy(chances, F.one_hot(i, N)) + chances.square() / 3


# Each makes N indices below N, from a table of N by N and such indices.
INDICES = [
    lambda x, i: i,
    lambda x, i: i.flip(0),
    lambda x, i: N - 1 - i,
    lambda x, i: (i * 3 + 1) % N,
    lambda x, i: i[i],
    lambda x, i: x.argmax(1),
    lambda x, i: x[0].argsort(),
    lambda x, i: paddle.arange(N),
    lambda x, i: (i * 5).clip(0, N - 1),
    lambda x, i: assigned(i, 1, 0),
    lambda x, i: paddle.where(i > 1, i, paddle.zeros_like(i)),
]
# Each makes another such table.
TABLES = [
    lambda x, i: x[i],
    lambda x, i: x[i - N],
    lambda x, i: x[:, i],
    lambda x, i: x[i.unsqueeze(1), i],
    lambda x, i: x + x[i[2]],
    lambda x, i: x + x[:, i[0]],
    lambda x, i: x + x[x > 0.5].sum(),
    lambda x, i: x + paddle.gather(x, paddle.nonzero(i > 1)[:, 0]).sum(),
    lambda x, i: x + paddle.gather(x.detach(), paddle.nonzero(i > N)[:, 0]).sum(),
    lambda x, i: x + paddle.gather(paddle.masked_select(x.detach(), x.abs() >= 0), i),
    lambda x, i: paddle.gather(x, i.astype("int32"), 1),
    lambda x, i: paddle.index_select(x, i, 1),
    lambda x, i: paddle.index_add(x, i, 0, x * 2),
    lambda x, i: paddle.scatter(x, i, x.reshape([N, N]) * 2, overwrite=False),
    lambda x, i: paddle.scatter_nd_add(x, i.unsqueeze(1), x.reshape([N, N])),
    lambda x, i: x * paddle.take_along_axis(x, i.unsqueeze(1), 1),
    lambda x, i: x * paddle.gather_nd(x, paddle.stack([i, i.flip(0)], 1)),
    lambda x, i: F.embedding(i, x.reshape([N, N]), padding_idx=1),
    lambda x, i: x * F.one_hot(i, N),
    lambda x, i: x * F.cross_entropy(x, paddle.where(i == 1, paddle.full_like(i, -100), i), reduction="sum"),
    lambda x, i: x * F.binary_cross_entropy(F.sigmoid(x), (x > 0).astype("float32")),
    lambda x, i: assigned(x, (paddle.arange(N), i), x[0] * 2),
    lambda x, i: assigned(x, i[1], 0.5),
    lambda x, i: shared(F.sigmoid(x), i),
]


def program(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(INDICES), draw.choice(TABLES)) for _ in range(10)]

    def function(x, i):
        tables = [x + i.astype("float32") / 9]
        for make_index, make_table in steps:
            i = make_index(tables[-1], i).reshape([N]).detach()
            tables.append(make_table(tables[-1], i).tanh() + x)
        return tables[1:]

    return function


@each_way
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))])
def test_a_valid_program_is_unchanged(way, seed, tmp_path, caplog):
    seed = seed * 10 + [*ways.TRACED, *ways.SAVED].index(way)
    draw = np.random.RandomState(seed)
    batches = [(draw.randn(N, N).astype(np.float32), draw.randint(N, size=N)) for _ in range(3)]
    run = way(program(seed), batches[0], tmp_path)
    stock = [exactly(run(*batch)) for batch in batches]
    safeops.enable()
    assert [exactly(run(*batch)) for batch in batches] == stock
    assert not safeops.events() and not [message for message in caplog.messages if "safeops" in message]
