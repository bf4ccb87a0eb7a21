"""Describing an op and binding a kernel to it, on NumPy's arrays."""

import numpy as np
import pytest

import safeops
from safeops._core import catalog
from safeops._core.backend import NumpyBackend
from safeops._core.checks import ranges
from safeops._core.checks.bindings import bind
from safeops._core.checks.declarations import Check, Checks, along
from safeops._core.runtime import pipeline

NUMPY, TABLE, INDEX = NumpyBackend(), np.zeros((3, 4)), np.array([0, 3])


def rules_of(guard, *args, **kwargs):
    return [bound.rule for bound in guard.bounds(NUMPY, args, kwargs)]


def limits(guard, *args, **kwargs):
    return [(rule.argument, rule.low, rule.high) for rule in rules_of(guard, *args, **kwargs)]


def test_a_new_description_gets_checks_its_hint_and_its_name_in_settings(monkeypatch):
    monkeypatch.setattr(catalog, "OPS", dict(catalog.OPS))
    catalog.describe("pick", Check("index", "ids", along("table")), hint="Count from 0.")
    guard = bind("pick", "table rows:ids")

    def pick():
        return pipeline.run(NUMPY, guard, ("cpu",), lambda table, rows: table[rows], (TABLE, INDEX), {})

    with pytest.raises(safeops.BadIndexError, match=r"(?s)pick: index 3 at rows\[1\].*Count from 0"), safeops.guard():
        pick()
    with pytest.raises(IndexError, match="out of bounds"), safeops.guard(disable="pick"):
        pick()
    with pytest.raises(safeops.ConfigError, match="already"):
        catalog.describe("pick")


def test_arguments_come_by_position_keyword_alias_or_default():
    guard = bind("gather", "x|input:source picks:index axis:dim=0")
    assert limits(guard, TABLE, INDEX) == [("picks", 0, 3)]
    assert limits(guard, TABLE, INDEX, 1) == limits(guard, picks=INDEX, input=TABLE, axis=-1) == [("picks", 0, 4)]


def test_the_roles_that_a_kernel_has_choose_its_checks():
    assert limits(bind("embedding", "table ids"), TABLE, INDEX) == [("ids", 0, 3)]
    assert limits(bind("embedding", "grad ids rows"), None, INDEX, 7) == [("ids", 0, 7)]
    assert limits(bind("scatter", "source at:coordinates"), TABLE, INDEX[None]) == [("at", 0, 3), ("at", 0, 4)]
    assert limits(bind("nll_loss", "scores labels dim"), TABLE, INDEX, 0) == [("labels", 0, 3)]
    assert limits(bind("nll_loss", "scores labels"), TABLE, INDEX) == [("labels", 0, 4)]


def test_only_checks_that_need_no_python_are_offered_to_the_native_gate():
    fixed = bind("gather", "source index", supply={"dim": 1}, negative=True)
    assert fixed.checks.checks == (Check("index", "index", along("source", 1), negative=True),)
    assert isinstance(fixed.checks, Checks)
    others = [
        bind("gather", "source index", supply={"dim": lambda given: given["source"].ndim - 1}),
        bind("gather", "source index dim", when=lambda given: given["dim"]),
        bind("gather", "source index dim", at_once=True),
    ]
    assert not any(isinstance(guard.checks, Checks) for guard in others)
    assert [limits(guard, TABLE, INDEX, 1) for guard in others] == [[("index", 0, 4)]] * 3
    assert limits(others[1], TABLE, INDEX, 0) == []
    assert [rules_of(guard, TABLE, INDEX, 1)[0].at_once for guard in others] == [False, False, True]


def test_a_devices_range_leaves_the_usual_one_alone():
    exception = ranges.DeviceRange("npu", ranges.only_if(lambda _, __, dim: dim == 0, ranges.from_start), "a test")
    guard = bind("gather", "source index dim", negative=True, ranges=(exception,))
    on_device = pipeline.as_on(NUMPY, guard, "npu")
    assert [limits(each, TABLE, INDEX, dim)[0][1] for each in (on_device, guard) for dim in (0, 1)] == [0, -4, -3, -4]


@pytest.mark.parametrize(
    ("op", "parameters", "said"),
    [
        ("gather", "x index dim", "no check has all its roles.*index source dim"),
        ("nll_loss", "scores labels skip:ignored", "no check reads ignored"),
        ("nms", "boxes s:score", "no check reads score"),
    ],
)
def test_a_binding_that_would_lose_a_check_is_refused(op, parameters, said):
    with pytest.raises(safeops.ConfigError, match=said):
        bind(op, parameters)
