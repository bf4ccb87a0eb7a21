"""A JDE-style post-process on a device whose `nonzero` is wrong, and the patch files for the real one."""

import importlib
import re
from importlib import metadata

import numpy as np
import packaging.markers
import pytest

import safeops
from safeops._core.catalog import names_of
from safeops._core.policy import patches
from safeops._core.policy.policy import Policy
from safeops._core.settings import Settings
from tests.backends.paddle.calls import on_cpu
from tests.process import ROOT, output_of, run_python

FILES = sorted(ROOT.glob("patches/paddle-windows-*.toml"))


@pytest.fixture
def detect(simulate):
    example = importlib.import_module("examples.paddle_jde")
    return lambda: example.detect(example.predictions())


@pytest.fixture
def shipped(tmp_path, simulate):
    """The shipped patch files, aimed at the simulated device."""
    for file in FILES:
        text = re.sub(r"(?m)^requires.*", "", file.read_text(encoding="utf-8"))
        (tmp_path / file.name).write_text(text.replace('"cuda"', f'"{simulate().name}"'), encoding="utf-8")
    return tmp_path


def test_garbage_faults_late_and_the_checks_name_it(simulate, detect):
    simulate(wrong=["nonzero"])
    with pytest.raises(OSError, match="CustomDevice error"):
        detect()
    simulate(wrong=["nonzero"])
    with pytest.raises(safeops.BadIndexError, match=r"gather_nd: index \d+ at index\[0, 0\]"), safeops.guard():
        detect()


def test_zeros_pass_every_check_and_give_one_wrong_detection_at_most(simulate, detect):
    assert len(on_cpu(detect)) > 100
    simulate(zeroed=["nonzero"])
    with safeops.guard():
        assert len(detect()) <= 1


@pytest.mark.parametrize("defect", ["wrong", "zeroed"])
def test_the_patches_give_the_cpus_detections(simulate, detect, shipped, defect):
    expected = on_cpu(detect)
    device = simulate(**{defect: ["nonzero"]})
    safeops.enable(patches=shipped)
    np.testing.assert_array_equal(detect(), expected)
    assert device.launches == {"gather_nd": 1}
    assert [(event.kind, event.op) for event in safeops.events()] == [
        ("fallback", "nonzero"),
        ("fallback", "multiclass_nms"),
    ]


@pytest.mark.parametrize(
    ("platform", "version", "applies"),
    [
        *(("win32", version, True) for version in ("2.3.0rc0", "2.3.0.post112", "2.3.1.post116", "2.3.2")),
        *(("win32", version, False) for version in ("2.2.2.post112", "2.4.0rc0", "2.6.2")),
        ("linux", "2.3.2", False),
    ],
)
def test_the_patches_apply_to_the_affected_releases_only(monkeypatch, platform, version, applies):
    environment = {**packaging.markers.default_environment(), "sys_platform": platform}
    monkeypatch.setattr(packaging.markers, "default_environment", lambda: dict(environment))
    monkeypatch.setattr(metadata, "version", {"paddlepaddle-gpu": version}.__getitem__)
    assert [patches.read(file).unmet is None for file in FILES] == [applies] * 2
    policy = Policy(Settings())
    for op in ("nonzero", "masked_select", "nms", "multiclass_nms", "matrix_nms"):
        assert (policy.remedy("paddle", names_of(op), "cuda") is not None) == applies


def test_the_example_shows_the_failure_and_its_cure():
    lines = output_of(run_python(ROOT / "examples" / "paddle_jde.py")).splitlines()
    cured = lines[0].replace("CPU:", "  with patch: ") + ", as on the CPU"
    assert "OSError" in lines[2]
    assert "BadIndexError: gather_nd" in lines[3]
    assert lines[6].endswith("WRONG")
    assert lines[7].endswith("WRONG")
    assert lines[4] == lines[8] == cured
