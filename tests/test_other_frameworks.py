"""A process whose framework safeops cannot guard is told so. Only the module's name counts, so it may be empty."""

import pytest

from tests.process import run_script


@pytest.mark.parametrize(
    ("imports", "said"),
    [
        ("safeops.auto, jax", "not JAX"),
        ("tensorflow, safeops.auto", "not TensorFlow"),
        ("safeops.auto, torch, jax", ""),
    ],
)
def test_it_is_said_once_and_is_no_warning(tmp_path, imports, said):
    for name in ("jax", "tensorflow"):
        (tmp_path / f"{name}.py").touch()
    process = run_script(tmp_path, f"import {imports}", PYTHONWARNINGS="error::UserWarning")
    assert process.returncode == 0
    assert [said in line for line in process.stderr.splitlines()] == [True] * bool(said)
