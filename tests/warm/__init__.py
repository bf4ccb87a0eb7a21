"""A warm parent: a process that has imported the framework once, and forks a child for each program that a test runs.

`parent.py` is that process. `client.py` stands in for `python` on a command line, and has the parent run the rest.
"""

import atexit
import functools
import importlib.util
import py_compile
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# Paddle is not preloaded: its simulated device must come before its import, and in 2.6 that import starts a thread.
FRAMEWORK = next((name for name in ("torch", "mindspore") if importlib.util.find_spec(name)), None)
PRELOADED = [name for name in ("numpy", FRAMEWORK, "sympy") if name and importlib.util.find_spec(name)]
# torch imports this with its first optimizer, which takes as long again as importing torch.
DYNAMO = ["torch._dynamo"] if FRAMEWORK == "torch" and importlib.util.find_spec("sympy") else []
# The variables that nothing reads before the program starts, so that each child can have its own.
READ_LATE = (
    *("SAFEOPS_", "PYTEST_", "RANK", "XDG_CACHE_HOME", "CXX", "IPYTHONDIR", "MPLCONFIGDIR", "YOLO_", "GLOO_"),
    *("TORCHINDUCTOR_CACHE_DIR", "_TORCHINDUCTOR_", "TRITON_CACHE_DIR", "PYTORCH_NVML_"),  # libraries set these
)
# These commands leave the framework to processes of their own.
_COMMANDS = [["-m", "safeops", name] for name in ("build", "doctor", "list", "probe")]


def choose(arguments, variables, folder, environment):
    """The command for `python ARGUMENTS`: a warm one if it uses the framework, and these extra variables allow."""
    if arguments[0] in ("-c", "-m"):
        program = arguments[1]
    else:
        script = Path(folder or "", arguments[0])
        program = script.read_text(errors="replace") if script.is_file() else ""
    is_command = arguments[:3] in _COMMANDS
    uses_it = FRAMEWORK and (is_command or FRAMEWORK in program)
    if not uses_it or not all(name.startswith(READ_LATE) for name in variables):
        return sys.executable
    # A program that compiles imports Dynamo by itself, since there the order of the imports matters.
    trains = re.search(r"optim|torchvision|tests\.backends", program) and not re.search("compile|_dynamo", program)
    starts_ranks = "os.fork" in program  # as the tests of the native build do, whose proof is a process of its own
    return python(environment, dynamo=bool(trains), descendants=is_command or starts_ranks)


def python(environment, *, dynamo=False, descendants=False):
    """A program that acts as `python` does in this environment, for a script, `-c` or `-m`.

    With `descendants`, it is also that program's `sys.executable`.
    """
    early = frozenset(pair for pair in environment.items() if not pair[0].startswith(READ_LATE))
    folder = _parent(early, *PRELOADED, *DYNAMO * dynamo)
    return f"{folder}/{'python-for-all' if descendants else 'python'}"


@functools.cache
def _parent(variables, *packages):
    """Start a parent, which lives as long as this process does. Returns the folder of its clients."""
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    for name, executable in (("python", sys.executable), ("python-for-all", f"{folder}/python-for-all")):
        client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), f"{folder}/socket", executable])
        Path(folder, name).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        Path(folder, name).chmod(0o755)
    # The parent's frames stay on each child's stack. Under this name, safeops does not take them for the user's.
    program = py_compile.compile(HERE / "parent.py", f"{folder}/parent.pyc", "<frozen warm parent>", doraise=True)
    with socket.socket(socket.AF_UNIX) as listener, tempfile.TemporaryFile() as errors:
        listener.bind(f"{folder}/socket")
        listener.listen()
        parent = subprocess.Popen(
            [sys.executable, program, str(listener.fileno()), *packages],
            env=dict(variables),
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            pass_fds=[listener.fileno()],
        )
        assert b"ready\n" in parent.stdout, errors.seek(0) or errors.read().decode()
    atexit.register(parent.communicate)
    atexit.register(parent.kill)  # this runs first; a worker that a test forked may still hold the parent's input open
    return folder
