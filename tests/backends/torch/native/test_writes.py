"""The gate cancels a write of any shape if an index is bad, with our kernel and with torch's own ops."""

import contextlib
import random

import pytest
import torch

import safeops
from safeops._backends.torch.training.steps import STEPS
from tests.backends.torch.native.stand_in import without_kernel
from tests.backends.torch.native.test_gate import NO_REMEDY, python_kernels

DTYPES = (torch.float32, torch.float16, torch.int64, torch.bool, torch.complex128)


def drawn(seed):
    """A target, its indices, and a write that takes both. No place is written twice."""
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, dtype = [pick.randint(2, 4) for _ in range(pick.randint(1, 4))], pick.choice(DTYPES)

    def numbers(*sizes):
        return torch.randint(9, sizes, generator=generator).to(dtype)

    def two_places(dim):
        return torch.randperm(shape[dim], generator=generator)[:2]

    target, dim = numbers(*shape[::-1]).permute(*reversed(range(len(shape)))), pick.randrange(len(shape))
    form, adds = pick.choice(["subscript", "subscript", "scatter", "copy", "fill"]), pick.random() < 0.3
    if form == "subscript":
        dims = sorted({dim, *(each for each in range(len(shape)) if pick.random() < 0.4)})
        indices = [two_places(each).reshape(pick.choice([(2,), (2, 1)])) for each in dims]

        def key(given):
            return [dict(zip(dims, given)).get(each) for each in range(dims[-1] + 1)]

        sizes = torch.ops.aten.index(target, key(indices)).shape
        values = numbers(*sizes[pick.randint(0, len(sizes)) :])
        return target, indices, lambda t, given: torch.ops.aten.index_put_(t, key(given), values.to(t.device), adds)
    index, sizes = two_places(dim), [2 if each == dim else size for each, size in enumerate(shape)]
    if form == "fill":
        return target, [index], lambda t, given: t.index_fill_(dim, given[0], 1)
    values = numbers(*sizes)
    if form == "copy":
        method = "index_add_" if adds else "index_copy_"
        return target, [index], lambda t, given: getattr(t, method)(dim, given[0], values.to(t.device))
    lined_up = [2 if each == dim else 1 for each in range(len(shape))]
    part = [size if each == dim else pick.randint(1, size) for each, size in enumerate(sizes)]

    def scatter(t, given):
        t.scatter_(dim, given[0].reshape(lined_up).expand(part), 1 if adds else values.to(t.device))

    return target, [index], scatter


@pytest.fixture(autouse=True)
def no_stale_weights():
    """A write to where an earlier test's weight lay would go to Python."""
    STEPS.optimizers._forget_addresses()


@pytest.fixture(params=["kernel", "ops"])
def gate(request, gpu):
    with without_kernel() if request.param == "ops" else contextlib.nullcontext():
        safeops.enable(mode="defer", **NO_REMEDY)
        yield


def assert_only_the_valid_write_lands(target, indices, write):
    expected, there = target.clone(), target.to("npu")
    write(expected, indices)
    with python_kernels() as entered:
        write(there, [index.to("npu") for index in indices])
    assert entered == []
    indices[-1].view(-1)[-1] = 10**6
    write(there, [index.to("npu") for index in indices])
    with pytest.raises(safeops.BadIndexError, match="1000000"):
        safeops.check()
    assert torch.equal(there.cpu(), expected)


def test_generated_writes(gate):
    for seed in range(150):
        assert_only_the_valid_write_lands(*drawn(seed))


def test_a_write_with_more_indices_than_one_block_takes(gpu):
    safeops.enable(mode="defer", **NO_REMEDY)
    count = 2**15 + 1
    values = torch.arange(count, dtype=torch.float32)
    assert_only_the_valid_write_lands(
        -values, [torch.arange(count).flip(0)], lambda t, given: t.index_copy_(0, given[0], values.to(t.device))
    )
