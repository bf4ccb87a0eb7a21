"""`pytest --safeops`, on a suite of a user's."""

import re
import textwrap

from tests.process import output_of, run_python

HEAD = """
import asyncio, sys, threading, unittest
import numpy as np, pytest, safeops
from safeops._core.runtime.state import state

loss = safeops.safe_loss(lambda labels: 0.0, labels="labels", num_classes=3)

def fault(label=7):
    loss(np.array([label]))
"""


def run(folder, source, *arguments, **variables):
    (folder / "test_it.py").write_text(HEAD + textwrap.dedent(source))
    command = ["-m", "pytest", "-p", "safeops._pytest_plugin", "-rA", "-Werror", *arguments]
    return run_python(*command, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="200", **variables)


def outcomes(process):
    """Each test's worst."""
    found = re.findall(r"^(PASSED|FAILED|ERROR) test_it.py::(?:\w+::)?test_(\w+)", process.stdout, re.MULTILINE)
    return {name: outcome for outcome, name in sorted(found, reverse=True)}


def test_without_the_flag_an_innocent_test_fails_and_with_it_the_guilty_one(tmp_path):
    source = """
        safeops.enable(mode="defer")
        def test_guilty(): fault()
        def test_innocent(): safeops.check()
    """
    assert outcomes(run(tmp_path, source)) == {"guilty": "PASSED", "innocent": "FAILED"}
    guarded = run(tmp_path, source, "--safeops")
    assert outcomes(guarded) == {"guilty": "FAILED", "innocent": "PASSED"}
    assert "safeops.BadIndexError: safe_loss: label 7" in guarded.stdout
    assert "sync_points.py" not in guarded.stdout and "pending at exit" not in guarded.stderr


def test_a_fault_stays_with_its_test_wherever_it_was_left(tmp_path):
    source = """
        @pytest.fixture
        def before(): fault()

        @pytest.fixture
        def after():
            yield
            fault()

        def test_setup(before): pass
        def test_teardown(after): pass
        def test_thread(): thread = threading.Thread(target=fault); thread.start(); thread.join()
        def test_task():
            async def main(): fault()
            asyncio.run(main())
        def test_failing(): fault(9); assert "its own" == "failure"
        def test_skipping(): fault(); pytest.skip()
        class TestCase(unittest.TestCase):
            def test_unittest(self): fault()
        def test_expecting():
            fault()
            with pytest.raises(IndexError): safeops.check()
        def test_disabling(): safeops.disable()
        def test_innocent(): assert state.process.policy.mode.name == "defer"; safeops.check()
    """
    process = run(tmp_path, source, "--safeops", SAFEOPS_MODE="defer")
    assert outcomes(process) == {
        **dict.fromkeys(["setup", "teardown"], "ERROR"),
        **dict.fromkeys(["thread", "task", "failing", "skipping", "unittest"], "FAILED"),
        **dict.fromkeys(["expecting", "disabling", "innocent"], "PASSED"),
    }
    assert "label 9" in process.stdout and "assert 'its own' == 'failure'" in process.stdout
    assert "safeops: mode defer" in process.stdout


def test_a_fault_at_import_is_the_modules(tmp_path):
    process = run(tmp_path, "fault()\ndef test_innocent(): pass", "--safeops", SAFEOPS_MODE="defer")
    assert "ERROR collecting test_it.py" in process.stdout and "label 7" in process.stdout
    assert outcomes(process) == {}


def test_without_the_flag_nothing_is_guarded_or_imported(tmp_path):
    (tmp_path / "test_alone.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert sys.modules['safeops._core.runtime.state'].state.current() is None\n"
        "    assert not {'torch', 'mindspore', 'paddle', 'numpy', 'wrapt'} & set(sys.modules)\n"
    )
    assert "safeops: mode" not in output_of(run(tmp_path, "", "test_alone.py", SAFEOPS_MODE="nonsense"))


def test_a_wrong_setting_is_a_usage_error(tmp_path):
    process = run(tmp_path, "", "--safeops", SAFEOPS_MODE="rase")
    assert process.returncode == 4 and "Did you mean 'raise'" in process.stderr


def test_torch_is_guarded_on_a_simulated_device_that_each_test_finds_healthy(tmp_path):
    source = """
        import torch

        def test_breaking(simulate):
            simulate(faulting=["gather"])
            with pytest.raises(RuntimeError, match="507018"):
                torch.ones(3, device="npu").gather(0, torch.tensor([1]).to("npu")).tolist()
        def test_guilty(simulate): torch.ones(3, device="npu").gather(0, torch.tensor([5]).to("npu"))
        def test_innocent(simulate):
            assert torch.ones(3, device="npu").gather(0, torch.tensor([1]).to("npu")).tolist() == [1]
    """
    process = run(tmp_path, source, "--safeops", "-Wdefault", SAFEOPS_MODE="async")
    assert outcomes(process) == {"breaking": "PASSED", "guilty": "FAILED", "innocent": "PASSED"}
    assert "gather: index 5" in process.stdout
