"""`safeops demo`: one training script on a faulting simulated device, without safeops and with it."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parent.parent
_TRACEBACK = "Traceback (most recent call last):\n"


class _Scene(NamedTuple):
    title: str
    guarded: bool
    arguments: tuple[str, ...]
    behaves: Callable[[subprocess.CompletedProcess[str]], bool]


def _dies_opaquely(process: subprocess.CompletedProcess[str]) -> bool:
    return process.returncode != 0 and "error code:507018" in process.stderr


def _learns(process: subprocess.CompletedProcess[str]) -> bool:
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", process.stdout)]
    return process.returncode == 0 and len(losses) > 1 and losses[-1] < losses[0] / 2


def _names_the_label(process: subprocess.CompletedProcess[str]) -> bool:
    has_line = re.search(r"BadIndexError: .*\s+at train\.py:\d", process.stderr)
    return process.returncode != 0 and bool(has_line) and "from dataset[37]" in process.stderr


_SCENES = (
    _Scene("Without safeops, the fault surfaces late, at an innocent line.", False, (), _dies_opaquely),
    _Scene("With safeops, the same script avoids that kernel and finishes.", True, (), _learns),
    _Scene(
        "A bad label is named, with its sample, before it reaches the device.", True, ("--bad-label",), _names_the_label
    ),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        print("The demo needs the `torch` extra. In the checkout, run: pip install '.[torch]'")
        return 1
    print("Training a small detector on a simulated accelerator whose IndexPut kernel faults.", flush=True)
    # Errors point past safeops's own files to the user's line, so the script has to run from elsewhere.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(_SCENES)) as pool:
        shutil.copy(_PACKAGE / "_demo" / "train.py", folder)
        processes = pool.map(lambda scene: _play(scene, folder), _SCENES)
        for number, (scene, process) in enumerate(zip(_SCENES, processes), 1):
            if not scene.behaves(process):
                _explain(scene, process)
                return 1
            print(f"\n{number}. {scene.title}\n   $ {_command(scene)}")
            print(textwrap.indent(process.stdout + _shorten(process.stderr), "   "), end="", flush=True)
    print("\n`import safeops.auto` at the top of a script does the same as `safeops run`.")
    return 0


def _command(scene: _Scene) -> str:
    return " ".join(["safeops run"] * scene.guarded + ["python train.py", *scene.arguments])


def _play(scene: _Scene, folder: str) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SAFEOPS_")}
    environment.update(OMP_NUM_THREADS="1", PYTHONIOENCODING="utf-8", PYTHON_COLORS="0")
    if _PACKAGE.parent.name not in ("site-packages", "dist-packages"):  # a checkout may not be installed
        paths = [str(_PACKAGE.parent), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "train.py", *scene.arguments]
    if scene.guarded:
        command = [sys.executable, "-m", "safeops", "run", *command]
    else:
        environment["SAFEOPS_MODE"] = "off"  # the demo itself may be under `safeops run`
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", errors="replace")


def _shorten(log: str) -> str:
    """The log with its traceback cut down to the script's innermost frame."""
    before, found, traceback = log.partition(_TRACEBACK)
    frames = re.findall(r'^  File "[^"]*train\.py"(.*\n    .*\n)', traceback, re.MULTILINE)
    error = re.search(r"^\S", traceback, re.MULTILINE)
    if not (found and frames and error):
        return log
    return f'{before}  File "train.py"{frames[-1]}{traceback[error.start() :]}'


def _explain(scene: _Scene, process: subprocess.CompletedProcess[str]) -> None:
    refusal = re.search(r"^safeops\.ConfigError: (.*)", process.stderr, re.MULTILINE)
    if refusal:
        print(f"\nThe demo cannot run: {refusal[1]}")
    else:
        print(f"\nThe demo failed. Expected: {scene.title}")
        print(f"`{_command(scene)}` exited with status {process.returncode}:\n{process.stdout}{process.stderr}")
