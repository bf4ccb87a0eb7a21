"""A program that is forked from the warm parent sees and does what it would in a new interpreter."""

import subprocess

import pytest

from tests import warm
from tests.process import environment, output_of, run_python, run_script

PROGRAMS = {
    "surroundings": """
import os, sys
print(sys.argv, sys.path, os.getcwd(), __name__, globals().get("__file__"), os.environ["SAFEOPS_MODE"], input())
print({"numpy", "safeops", "sympy", "torch"} & set(sys.modules))
""",
    "error": "import sys\nsys.excepthook = lambda *error: print(error[1], error[2].tb_frame.f_code.co_filename)\n1 / 0",
    "exit": "import atexit, sys\natexit.register(print, 'last')\nprint('first', file=sys.stderr)\nsys.exit(3)",
    "unflushed": "import ctypes\nctypes.CDLL(None).puts(b'from C')\nlog = open(2, 'w', closefd=False)\nlog.write('.')",
    "signal": "import os, signal\nos.kill(os.getpid(), signal.SIGTERM)",
}


@pytest.mark.parametrize("way", [["torch_job.py"], ["-m", "torch_job"], ["-c"]], ids=["script", "-m", "-c"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_warm_and_cold_runs_agree(tmp_path, name, way):
    program = f"# torch\n{PROGRAMS[name]}"
    (tmp_path / "torch_job.py").write_text(program)
    arguments = [*way, program, "a b"]
    forked, cold = (
        run_python(*arguments, cwd=tmp_path, stdin="typed\n", cold=cold, SAFEOPS_MODE="defer") for cold in (False, True)
    )
    assert forked.args != cold.args
    assert (forked.returncode, forked.stdout, forked.stderr) == (cold.returncode, cold.stdout, cold.stderr)


def test_safeops_can_still_come_before_torch(tmp_path):
    source = """
        import sys, safeops.auto
        print("torch" in sys.modules, "safeops._backends.torch" in sys.modules)
        import torch.nn
        print(type(torch.__spec__.loader).__name__, "numpy" in sys.modules)
        torch.zeros(3)[torch.tensor([5])] = 1
    """
    done = run_script(tmp_path, source)
    assert done.stdout.split() == ["False", "False", "SourceFileLoader", "True"]
    assert "BadIndexError: index_put: index 5" in done.stderr and "warm parent" not in done.stderr


def test_each_program_has_random_streams_of_its_own():
    code = "import numpy, random, torch; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    assert len({number for _ in range(2) for number in output_of(run_python("-c", code)).split()}) == 6


def test_the_parents_imports_read_none_of_the_variables_that_differ_between_programs():
    code = f"""if True:
        import os, sys

        def noted(variables, name, get=type(os.environ).__getitem__):
            if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # a subprocess is handed all of them
                print(name)
            return get(variables, name)

        type(os.environ).__getitem__ = noted
        import {", ".join(warm.PRELOADED)}
        os._exit(0)
    """
    read = output_of(run_python("-c", code, PYTHONUNBUFFERED="1")).split()
    assert read and [name for name in read if name.startswith(warm.READ_LATE)] == []


def test_a_program_ends_when_its_client_is_killed():
    command = [warm.python(environment()), "-c", "import time; print(flush=True); time.sleep(600)"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"\n"
        client.kill()
        client.communicate(timeout=60)  # it returns once the program has let go of the pipe
