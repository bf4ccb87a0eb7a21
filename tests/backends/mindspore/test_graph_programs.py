"""Generated valid programs give stock's bytes, gradients included, in each way of compiling them."""

import importlib.util
import random
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import ops

import safeops
from tests.backends.mindspore.calls import floats

# Each turns `x`, of 4 by 4, into another such tensor. `i` and `j` are four indices each, and `p` a permutation.
STATEMENTS = [
    "x = x[{i}]",
    "x = x[:, {i}]",
    "x = x + x[{i}, {j}]",
    "x = x * x[{i}[1]]",
    "x = ops.tanh(x)[{i}]",
    "x = x[None][{i} * 0, {j}]",
    "x = x * 1\nx[{p}] = x[{i}] * 2",
    "x = x * 1\nx[{p}, {j}] = x[0] + 1",
    "x = ops.gather(x, {i}, 1)",
    "x = self.gather(x, {i}, 0)",
    "x = x + self.gather(self.weight, {i}, 1)",
    "x = x.gather({i}, 1)",
    "x = ops.gather_elements(x, 1, ops.stack(({i}, {j}, {p}, {i})))",
    "x = x * ops.gather_nd(x, ops.stack(({i}, {j}), 1))",
    "x = ops.tensor_scatter_add(x, ops.stack(({p}, {j}), 1), x[1])",
    "x = x + self.words({i})",
    "x = x + ops.cross_entropy(x.astype(ms.float32), {i}.astype(ms.int32)).astype(x.dtype)",
    "x = x + self.entropy(x, {i}.astype(ms.int32)).astype(x.dtype)",
    "x = x + ops.binary_cross_entropy(ops.sigmoid(x), ops.sigmoid(x[{i}])).astype(x.dtype)",
    "for k in range(2):\n    x = x[{i}] + k",
]
MODULE = """
import mindspore as ms
from mindspore import nn, ops


class Program(nn.Cell):
    def __init__(self, values):
        super().__init__()
        self.gather, self.entropy = ops.Gather(), nn.CrossEntropyLoss()
        self.weight = ms.Parameter(values * 2, name="weight")
        self.words = nn.Embedding(4, 4, embedding_table=values * 3)

    def construct(self, x, narrow, wide):
{body}
        return (x * x).sum()
"""


def generated(seed, statements, folder):
    draw, lines = random.Random(seed), []
    for statement in statements:
        kind = draw.choice(["narrow", "wide"])
        lines += statement.format(
            i=f"{kind}[{draw.randrange(3)}]", j=f"{kind}[{draw.randrange(3)}]", p=f"{kind}[3]"
        ).split("\n")
        lines.append("x = ops.tanh(x)")
    path = folder / f"program_{folder.name}.py"
    path.write_text(MODULE.format(body="\n".join(" " * 8 + line for line in lines)))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module
    spec.loader.exec_module(module)
    return module.Program


def both_of(program):
    return ops.value_and_grad(program, 0, ms.ParameterTuple(program.trainable_params()))


def in_graph_mode(program):
    ms.set_context(mode=ms.GRAPH_MODE)
    return both_of(program)


def in_half_precision(program):
    return in_graph_mode(program.to_float(ms.float16))


def recomputed(program):
    program.recompute()
    return in_graph_mode(program)


def under_an_eager_gradient(program):
    ms.set_context(mode=ms.PYNATIVE_MODE)

    @ms.jit
    def forward(x, narrow, wide):
        return program(x, narrow, wide)

    return ops.value_and_grad(forward, None, ms.ParameterTuple(program.trainable_params()))


def flat(value):
    return [part for item in value for part in flat(item)] if isinstance(value, tuple) else [value.asnumpy().tobytes()]


WAYS = [in_graph_mode, in_half_precision, recomputed, under_an_eager_gradient]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("way", WAYS)
def test_a_valid_program_is_unchanged(way, seed, tmp_path, graph_mode, in_empty_folder, notices):
    # Between them, the four ways of one seed have every statement.
    statements = random.Random(seed).sample(STATEMENTS, len(STATEMENTS))[WAYS.index(way) :: len(WAYS)]
    kind = generated(seed, ["x = x + self.words({i}) * self.weight", *statements], tmp_path)

    def results():
        draw = np.random.default_rng(seed)
        run, found = way(kind(floats(draw.normal(size=(4, 4))))), []
        for _ in range(3):
            indices = np.vstack([draw.integers(4, size=(3, 4)), draw.permutation(4)])
            found += flat(
                run(floats(draw.normal(size=(4, 4))), ms.Tensor(indices, ms.int32), ms.Tensor(indices, ms.int64))
            )
        return found

    expected = results()
    safeops.enable()
    assert results() == expected
    assert notices() == []
    assert not safeops.events()
