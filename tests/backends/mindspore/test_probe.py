"""`safeops probe` and debug mode in MindSpore. Every kernel here is the CPU's."""

import re

import mindspore as ms
import pytest

import safeops
from safeops._core import catalog
from safeops._core.policy import patches
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases
from safeops._doctor.probe.mindspore_kit import _ROWS, KIT
from tests.process import output_of, run_python

# The CPU under the name of an Ascend, whose GatherNd is wrong unless it is pinned to the CPU.
VENDOR = """
import mindspore as ms
from safeops._backends.mindspore import internals
from safeops._doctor.probe.mindspore_kit import KIT

if hasattr(ms, "runtime"):
    ms.runtime.launch_blocking()
KIT.rows = [row for row in KIT.rows if row.op in ("gather", "gather_nd")]
chosen, own = [], ms.ops.GatherNd.__call__
KIT.select = lambda kind, number: chosen.append(kind)
internals.device_target = lambda: "Ascend" if chosen[0] == "npu" else "CPU"

def call(self, *args):
    return own(self, *args) + int(chosen[0] == "npu" and self.attrs.get("primitive_target") != "CPU")

ms.ops.GatherNd.__call__ = call
"""


def test_every_guarded_op_has_a_call():
    safeops.enable()
    guarded = {op for framework, op in state.status if framework == "mindspore" and op in catalog.OPS}
    assert guarded - {"schedule", "ps_roi_pool"} <= {row.op for row in KIT.rows}


@pytest.mark.thorough
def test_the_cpu_passes_and_no_file_is_left_behind(tmp_path):
    output = output_of(run_python("-m", "safeops", "probe", "--device", "CPU", cwd=tmp_path))
    sound = re.search(r"mindspore on cpu: no defect found; (\d+) ops are sound", output)
    assert int(sound[1]) >= len({row.op for row in _ROWS})
    assert "warning" not in output
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_kernel_is_compared_with_the_cpu_in_another_process_and_patched(tmp_path):
    (tmp_path / "vendor.py").write_text(VENDOR)
    done = run_python(
        "-m", "safeops", "probe", "--import", "vendor", "--device", "Ascend", "--write", "found", cwd=tmp_path
    )
    assert done.returncode == 1, done.stdout + done.stderr
    (patch,) = map(patches.read, (tmp_path / "found").iterdir())
    assert (patch.ops, patch.devices, patch.remedy) == (("gather_nd",), ("npu",), "cpu")
    assert patch.requires == (f"mindspore=={ms.__version__}",)


@pytest.mark.parametrize("row", KIT.rows, ids=lambda row: row.label)
def test_every_call_gives_the_known_answer_under_the_cpu_remedy(row):
    safeops.enable(fallback=row.op)
    case = next(cases.cases_of(KIT, row))
    if row.label in ("multilabel_margin_loss", "mint.normal"):  # as docs/mindspore.md says
        with pytest.raises(RuntimeError, match=r"Unsupported op|unregistered"):
            cases.run(KIT, case)
    else:
        assert cases.run(KIT, case) is None


@pytest.mark.parametrize("row", _ROWS, ids=lambda row: row.label)
def test_debug_mode_changes_no_result_or_gradient(called_ascend, row):
    safeops.enable(mode="debug")
    for case in cases.cases_of(KIT, row):
        if case.variant._replace(backward=False).is_plain:
            assert cases.run(KIT, case) is None
