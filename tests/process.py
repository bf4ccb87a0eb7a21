"""Run code in a process of its own, as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests import warm

ROOT = Path(__file__).resolve().parent.parent


def environment(**variables):
    """This process's environment with the checkout importable, and no settings but these and the choice of checks."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAFEOPS_")}
    inherited["SAFEOPS_NATIVE"] = os.environ.get("SAFEOPS_NATIVE", "off")
    return {**inherited, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **variables}


def run_python(*arguments, cwd=None, stdin=None, timeout=600, cold=False, **variables):
    """Run `python ARGUMENTS` with extra environment variables; returns the completed process.

    A program that names the framework is forked from a warm parent, which has imported it already. Pass `cold=True`
    for a new interpreter, if the test is about start-up, signals or exit, or sets a variable that an import reads.
    """
    arguments = list(map(str, arguments))
    return subprocess.run(
        [sys.executable if cold else warm.choose(arguments, variables, cwd, environment()), *arguments],
        env=environment(**variables),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_script(folder, source, *arguments, **options):
    """Save `source` as train.py in `folder` and run it there."""
    script = Path(folder) / "train.py"
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    return run_python(script, *arguments, cwd=folder, **options)


def output_of(process):
    """The standard output of a process that must have succeeded."""
    assert process.returncode == 0, f"exit {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process.stdout
