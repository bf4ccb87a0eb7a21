"""`safeops probe` and debug mode on Paddle's simulated device."""

import re

import numpy as np
import paddle
import pytest

import safeops
from safeops._core import catalog
from safeops._core.checks.descriptions import Results
from safeops._core.policy import patches
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases
from safeops._doctor.probe.paddle_kit import KIT
from tests.process import run_python

DEFECTS = {"wrong": ["nonzero"], "faulting": ["gather_nd"], "missing": ["embedding"]}
# A real defect: on a device without this kernel, Paddle 2.6 leaves garbage wherever it does not write.
PADDLES_OWN = {"index_put": "wrong"} if paddle.__version__.startswith("2.") else {}


def probe(folder, *arguments, **defects):
    (folder / "vendor.py").write_text(f"from safeops.testing import _paddle\n_paddle.simulate(**{defects})")
    done = run_python("-m", "safeops", "probe", "--import", "vendor.py", *arguments, cwd=folder)
    return done, {op: kind for kind, op in re.findall(r"^(missing|faulting|wrong) +(\w+)", done.stdout, re.MULTILINE)}


def test_every_guarded_op_has_a_call():
    safeops.enable()
    guarded = {op for framework, op in state.status if framework == "paddle" and op in catalog.OPS}
    assert {row.op for row in KIT.rows} == guarded - {"schedule"}


@pytest.mark.simulated
def test_a_healthy_device_gives_no_false_finding(tmp_path):
    done, found = probe(tmp_path)
    assert (done.returncode, found) == (len(PADDLES_OWN), PADDLES_OWN), done.stdout + done.stderr
    dense = {row.op for row in KIT.rows if not row.op.startswith("sparse")}  # the simulated device has only those
    assert f"found; {len(dense) - len(found)} ops are sound" in done.stdout


def job():
    table = paddle.to_tensor(np.arange(6, dtype="float32").reshape(3, 2), stop_gradient=False)
    rows = paddle.nn.functional.embedding(paddle.to_tensor([2, 0]), table)
    picked = paddle.gather_nd(rows, paddle.nonzero(rows > 0))
    picked.sum().backward()
    return picked.tolist(), table.grad.tolist()


def test_break_probe_load_and_the_job_runs_right(simulate, tmp_path):
    done, found = probe(tmp_path, "--device", "simdev", "--write", "found", **DEFECTS)
    expected = {op: kind for kind, (op,) in DEFECTS.items()}
    assert (done.returncode, found) == (1, {**expected, **PADDLES_OWN}), done.stdout + done.stderr
    assert {patches.read(path).requires for path in (tmp_path / "found").iterdir()} == {
        (f"paddlepaddle=={paddle.__version__}",)
    }
    simulate(**DEFECTS)
    with pytest.raises(RuntimeError, match="NotFound"):
        job()
    safeops.enable(patches=tmp_path / "found")
    assert job() == ([4, 5, 1], [[0, 1], [0, 0], [1, 1]])


# Paddle builds these from other ops, so they have no kernel to break.
COMPOSITES = ("take", "index_fill", "masked_scatter", "scatter_reduce", "multi_margin_loss", "multilabel_margin_loss")
WITH_KERNELS = [row for row in KIT.rows if row.suits("simdev") and row.op not in (*PADDLES_OWN, *COMPOSITES)]


@pytest.mark.parametrize("row", WITH_KERNELS, ids=lambda row: row.label)
def test_debug_mode_passes_a_sound_kernel_and_names_a_broken_one(simulate, row):
    KIT.select("simdev", None)
    listed = [case for case in cases.cases_of(KIT, row) if case.variant.has_usual_dtypes]
    listed = [case for case in listed if case.variant.shape in ("plain", "duplicates")]
    unguarded = [cases.run(KIT, case) for case in listed]
    safeops.enable(mode="debug")
    assert [cases.run(KIT, case) for case in listed] == unguarded
    for defect in ("faulting",) if catalog.OPS[row.op].results is Results.OPEN else ("faulting", "wrong"):
        simulate(**{defect: [row.op]})
        with pytest.raises(safeops.DeviceFaultError, match="this op failed on valid input") as caught:
            cases.run(KIT, listed[0])
        simulate(**{defect: [row.op]})
        with safeops.guard(fallback=re.search(r"SAFEOPS_FALLBACK=(\w+)", str(caught.value))[1]):
            assert cases.run(KIT, listed[0]) == unguarded[0]
        safeops.disable()
        safeops.enable(mode="debug")
