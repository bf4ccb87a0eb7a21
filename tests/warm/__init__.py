"""A warm parent: a process that has imported torch once, and forks a child for each program that a test runs.

`parent.py` is that process. `client.py` stands in for `python` on a command line, and has the parent run the rest.
"""

import atexit
import functools
import importlib.util
import py_compile
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# What the parent imports, of what is installed. Most programs for the other frameworks are about their start or exit.
PRELOADED = [name for name in ("numpy", "torch", "sympy") if importlib.util.find_spec(name)]
# The variables that nothing reads before the program starts, so that each child can have its own.
READ_LATE = (
    *("SAFEOPS_", "PYTEST_", "RANK", "XDG_CACHE_HOME", "CXX", "IPYTHONDIR", "MPLCONFIGDIR", "YOLO_", "GLOO_"),
    *("TORCHINDUCTOR_CACHE_DIR", "_TORCHINDUCTOR_", "TRITON_CACHE_DIR", "PYTORCH_NVML_"),  # libraries set these
)


def suits(arguments, variables, folder):
    """Whether `python ARGUMENTS` uses torch, and can be forked with these extra variables."""
    if arguments[0] in ("-c", "-m"):
        program = arguments[1]
    else:
        script = Path(folder or "", arguments[0])
        program = script.read_text(errors="replace") if script.is_file() else ""
    return "torch" in PRELOADED and "torch" in program and all(name.startswith(READ_LATE) for name in variables)


def python(environment):
    """A command that acts as `python` does in this environment, for a script, `-c` or `-m`."""
    early = frozenset(pair for pair in environment.items() if not pair[0].startswith(READ_LATE))
    return [sys.executable, "-I", "-S", str(HERE / "client.py"), _parent(early)[1]]


@functools.cache
def _parent(variables):
    """Returns a parent that is ready, and its address. It lives as long as this process does."""
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    # The parent's frames stay on each child's stack. Under this name, safeops does not take them for the user's.
    program = py_compile.compile(HERE / "parent.py", f"{folder}/parent.pyc", "<frozen warm parent>", doraise=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        parent = subprocess.Popen(
            [sys.executable, program, str(listener.fileno()), *PRELOADED],
            env=dict(variables),
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    assert parent.stdout.readline() == b"ready\n", parent.communicate()[1].decode()
    return parent, f"{folder}/socket"
