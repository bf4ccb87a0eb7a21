"""Every call in the probe's kit, on the good and the bad sample that its op's description gives."""

import contextlib
import importlib

import numpy as np
import pytest

import safeops
from safeops._core import catalog
from safeops._core.evidence.history import History
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases
from safeops._ops.samples import SampleDraw

# In MindSpore, the first drops a write that is out of range, and the second clips its index.
VALID_BY_DESIGN = ("tensor_scatter_elements", "Tensor.take")
# These have no input that can be bad.
UNCHECKED = ("nonzero", "masked_select", "schedule")

each_op = pytest.mark.parametrize("op", [op for op in catalog.OPS if op not in UNCHECKED])
pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse.*:UserWarning", "ignore::safeops.SafeOpsWarning")


@pytest.fixture
def kit(request):
    kit = importlib.import_module(f"safeops._doctor.probe.{request.config.getoption('framework')}_kit").KIT
    kit.select("cpu", None)
    if kit.backend.name == "paddle":
        # Its simulated device turns views off, and without them Paddle loses the write in `x[i, :, j] = v`.
        importlib.import_module("paddle").set_flags({"FLAGS_use_stride_kernel": True})
    return kit


@pytest.fixture
def rows(kit, op):
    """Where the op is a part of this release, and safeops can reach it."""
    with safeops.guard():
        problem = state.status.get((kit.backend.name, op), "it is not guarded in this framework")
    found = [row for row in kit.rows if row.op == op]
    if problem or not found:
        pytest.skip(problem or "this release has no call for it")
    return found


@each_op
def test_the_bad_sample_is_named_with_its_value(kit, op, rows):
    spoilable = [row for row in rows if row.drawn(SampleDraw()).bad and row.label not in VALID_BY_DESIGN]
    assert spoilable
    for row in spoilable:
        case, state.history = cases.usual_case(row, SampleDraw()).spoiled(), History()
        call = cases.prepared(kit, case, case.tensors(kit))
        with contextlib.suppress(safeops.BadInputError):  # legal but suspect input only warns
            safeops.safe_loss(lambda call=call: type(call()))()
        (event,) = safeops.events()
        value = case.sample.bad.value
        said = "the mask selects" if value is True else "NaN" if np.isnan(value) else f" {value}"
        assert event.op == op and said in event.message.splitlines()[0], row.label


@each_op
@pytest.mark.parametrize("size", [None, 64], ids=["as probed", "as timed"])
def test_the_good_sample_gives_its_known_answer(kit, op, rows, size):
    if (kit.backend.name, op) in {("mindspore", "multilabel_margin_loss"), ("mindspore", "normal")}:
        pytest.skip("there is no CPU kernel")
    # Many of MindSpore's calls reach a CPU kernel only through the remedy.
    safeops.enable(fallback=op if kit.backend.name == "mindspore" else ())
    for row in rows:
        assert cases.run(kit, cases.Case(row, cases.Variant(), row.drawn(SampleDraw(size=size)))) is None, row.label
    assert {event.kind for event in safeops.events()} <= {"fallback"}
