"""Every way of checking gives one answer: the same fault, the same replaced values, and the same strides.

The calls are generated from seeds. Their ops are this file's own, and return a copy of what their kernel was given.
"""

import contextlib
import functools
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

import safeops
from safeops._backends.torch import reading
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import mechanism
from safeops._core.backend import NumpyBackend
from safeops._core.checks import declarations, violations
from safeops._core.checks.declarations import Check, Checks, number
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import KINDS
from safeops._core.evidence import refusals
from safeops._core.runtime import records
from tests.backends.torch.native.stand_in import without_kernel
from tests.backends.torch.native.test_gate import python_kernels

INTEGERS, FLOATS = [torch.int64, torch.int32, torch.uint8], [torch.float64, torch.float32, torch.half, torch.bfloat16]
SIZE = number("size")
CHECKS = {
    "index": Check("index", "values", SIZE),
    "index_from_end": Check("index", "values", SIZE, negative=True),
    "label": Check("label", "values", SIZE, ignore="ignore"),
    "offsets": Check("offset", "values", SIZE),
    "offsets_from_anywhere": Check("offset", "values", SIZE, any_start=True),
    "column": Check("batch_index", "values", SIZE, column=0),
    "closed": Check("probability", "values"),
    "half_open": Check("weight", "values"),
    "open": Check("finite_point", "values"),
}
CLOSED = [(0, 1), (0.1, 5), (-1, 5), (-0.3, -0.1), (-math.inf, 0), (2.5, math.inf), (1e-6, 1e9), (-math.inf, math.inf)]
OTHER_RANGES = {"half_open": [(0, math.inf), (-2, 3), (0.5, 2)], "open": [(-math.inf, math.inf), (-0.25, 4)]}


@functools.cache
def define_ops():
    library = torch.library.Library("lowerings", "DEF")
    for name, check in CHECKS.items():
        library.define(f"{name}(Tensor values, int size, int ignore) -> Tensor")
        library.impl(name, lambda values, *_: values.clone(), "CompositeExplicitAutograd")
        assert mechanism.chosen().guard(f"lowerings::{name}", Guard("take", Checks("values size ignore", check)))
    return library


class Call(NamedTuple):
    op: str
    memory: torch.Tensor
    view: tuple  # the arguments of `as_strided`
    size: int
    ignore: int
    limits: tuple

    def values(self, device):
        return self.memory.to(device).as_strided(*self.view)


def laid_out(values, rng, may_repeat):
    """Memory and a view of it with these values: permuted, with gaps, at an offset, and perhaps expanded."""
    order, step = rng.sample(range(values.dim()), values.dim()), rng.choice([1, 1, 2])
    strides, length = [0] * values.dim(), step
    for dim in order:
        strides[dim], length = length, length * values.shape[dim] + rng.choice([0, 0, 1])
    memory, start = torch.full([length + 3], 77).to(values.dtype), rng.choice([0, 3])
    view = memory.as_strided(values.shape, strides, start).copy_(values)
    view = view.expand([rng.choice([1, 3]) if size == 1 and may_repeat else size for size in view.shape])
    return memory, (view.shape, view.stride(), start)


def generate(seed):
    rng = random.Random(seed)
    op, size, ignore = list(CHECKS)[seed % len(CHECKS)], rng.choice([1, 3, 200, 300]), rng.choice([-100, 0, 255])
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 4))]
    limits, dtype = (), rng.choice(INTEGERS)
    if op.startswith("offsets"):
        shape, dtype = [rng.choice([1, 2, 7, 600])], rng.choice(INTEGERS[:2])
        numbers = [0, *sorted(rng.randint(0, size) for _ in range(shape[0] - 1))]
        edges = [-1, 1, size // 2, size, size + 1, 2**30]
    elif op == "column":
        shape, dtype = [rng.choice([1, 4]), rng.choice([2, 5])], rng.choice(FLOATS)
        numbers = [rng.randrange(min(size, 200)) if at % shape[1] == 0 else -9.5 for at in range(math.prod(shape))]
        edges = [-0.0, -0.5, size - 0.5, size, math.nan, math.inf]
    elif CHECKS[op].size is None:
        limits = rng.choice(OTHER_RANGES.get(op, CLOSED))
        dtype = rng.choice(FLOATS + INTEGERS[:1] * (op == "closed" and limits[1] >= 1))
        inside = max(limits[0], -9) / 2 + min(limits[1], 9) / 2
        numbers = [inside if dtype.is_floating_point else math.ceil(max(limits[0], 0))] * math.prod(shape)
        edges = [-3, 0, 1, 2, 6]
        if dtype.is_floating_point:
            ends = torch.tensor(limits).double().to(dtype)
            near = [ends, *(ends.nextafter(torch.full_like(ends, way)) for way in (-math.inf, math.inf))]
            edges = [*torch.cat(near).tolist() * 2, -3, -0.0, 0.05, math.inf, -math.inf, math.nan, -math.nan]
    else:
        numbers = [rng.randrange(min(size, 256)) for _ in range(math.prod(shape))]
        edges = [-size - 1, -size, -1, size, size + 1, ignore, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for _ in range(rng.choice([0, 1, 2, 6])):
        numbers[rng.choice([0, rng.randrange(len(numbers))])] = rng.choice(edges)
    values = torch.tensor(numbers, dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)
    may_repeat = not op.startswith("offsets") and op != "column"
    return Call(op, *laid_out(values.view(shape), rng, may_repeat), size, ignore, limits)


class Outcome(NamedTuple):
    fault: object
    values: list
    strides: list

    @classmethod
    def of(cls, violation, result):
        fault = violation and (violation.rule.kind, violation.position, repr(violation.value), violation.offenders)
        numbers = ["NaN" if number != number else number for number in result.reshape(-1).tolist()]
        return cls(fault, numbers, [stride for stride, size in zip(result.stride(), result.shape) if size > 1])


def with_numpy(call):
    """The strides that are expected are those of the unguarded op."""
    values = call.values("cpu")
    given, found = {"values": values, "size": call.size, "ignore": call.ignore}, []
    array = original = reading.to_numpy(values)
    for bound in CHECKS[call.op].bounds(BACKEND, given):
        bound = bound._replace(values=reading.to_numpy(bound.values), source=original)
        found.append(violations.examine(bound.rule, bound.values))
        array = NumpyBackend().harmless(bound, array, KINDS[bound.rule.kind].harmless)
    replaced = torch.from_numpy(np.array(array)).to(values.dtype)
    if values.dtype is torch.bfloat16 and call.op == "closed":  # NumPy lacks it, and an end may round outwards
        low, high = torch.tensor(call.limits)
        outside = (replaced.float() < low) | (replaced.float() > high)
        replaced = torch.where(outside, replaced.nextafter(((low + high.clamp(max=9)) / 2).to(values.dtype)), replaced)
    return Outcome.of(next(filter(None, found), None), values.clone().copy_(replaced))


def with_torch(call, device, native, mode="defer"):
    """Returns the outcome, and whether Python took the call."""
    seen, record, result = [], refusals.record, torch.empty(0)
    with pytest.MonkeyPatch.context() as patch, python_kernels() as entered, contextlib.suppress(safeops.BadInputError):
        patch.setattr(refusals, "record", lambda *args, **more: seen.append(args[1]) or record(*args, **more))
        safeops.enable(mode=mode, native=native)
        result = getattr(torch.ops.lowerings, call.op)(call.values(device), call.size, call.ignore)
        safeops.check()
    safeops.disable()
    return Outcome.of(seen[0] if seen else None, result.cpu()), bool(entered)


@contextlib.contextmanager
def as_if_large():
    """The portable checks then reduce the values on the device, and do not copy them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "SMALL", 0)
        patch.setattr(reading, "SMALL", 0)
        yield


LOWERINGS = {
    "portable host": ("cpu", "off", contextlib.nullcontext),
    "portable copy": ("npu", "off", contextlib.nullcontext),
    "portable reduction": ("npu", "off", as_if_large),
    "native host": ("cpu", "on", contextlib.nullcontext),
    "ATen ops": ("npu", "on", without_kernel),
    "CUDA kernel": ("npu", "on", contextlib.nullcontext),
}


def compare(seeds, monkeypatch):
    define_ops()
    faults = 0
    for seed in seeds:
        call = generate(seed)
        if call.limits:
            monkeypatch.setitem(declarations.FIXED_RANGES, CHECKS[call.op].kind, call.limits)
        expected = with_numpy(call)
        faults += expected.fault is not None
        gate_knows_the_type = call.memory.is_floating_point() or not call.limits
        for name, (device, native, context) in LOWERINGS.items():
            where = f"{name}, seed {seed}: {call}"
            with context():
                waited, in_python = with_torch(call, device, native)
                at_once, in_python_at_once = with_torch(call, device, native, "raise")
            assert (waited, at_once.fault) == (expected, expected.fault), where
            if native == "on" and gate_knows_the_type:  # Python would hide a gate that suspects too much
                is_bad = expected.fault is not None
                assert (in_python, in_python_at_once) == (is_bad and device == "cpu", is_bad), where
    assert len(seeds) / 5 < faults < len(seeds) * 4 / 5


def test_every_lowering_gives_numpys_answer(gpu, monkeypatch):
    compare([*range(270), 933, 1271, 2454, 3259], monkeypatch)  # the last are expanded, with a dimension of size 1


@pytest.mark.slow
def test_so_it_does_on_many_more_calls(gpu, monkeypatch):
    compare(range(270, 4000), monkeypatch)
