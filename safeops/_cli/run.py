"""`safeops run COMMAND...`: guard a program, and every Python that it starts, without editing it."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from safeops._core import settings
from safeops._core.errors import ConfigError
from safeops._core.policy.policy import Policy
from safeops._core.terminal import inert
from safeops._doctor.child import Outcome

_STARTUP = Path(__file__).resolve().parent / "startup"
# Schedulers send these to the process that they started. A terminal sends Ctrl-C and Ctrl-\ to the whole group.
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_TERMINAL = ("SIGINT", "SIGQUIT")
_ADVICE = {
    "SIGKILL": "The system does that when memory runs out. If memory was fine,",
    **dict.fromkeys((*_FORWARDED, *_FROM_TERMINAL), "If nobody stopped it,"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="such as: python train.py")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("run needs a command, as in: safeops run python train.py")
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        command = [sys.executable, *command]
    environment = dict(os.environ)
    if Policy(settings.from_environment()).mode.guards:  # a wrong setting fails here, once, and not in each child
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    try:
        # Descriptors stay open for a shell's `<(...)` and for launchers that pass sockets.
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None
    _forward_signals(child)
    status = child.wait()
    killer = Outcome(status, timed_out=False, stdout="", stderr="").signal
    if killer is not None:
        advice = _ADVICE.get(killer, "A crash like this often means a broken installation:")
        print(f"safeops: {inert(command[0])} was killed by {killer}. {advice} run `safeops doctor`.", file=sys.stderr)
    return 128 - status if status < 0 else status


def _forward_signals(child: subprocess.Popen[bytes]) -> None:
    for name in (*_FORWARDED, *_FROM_TERMINAL):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: _forward(child, number))


def _forward(child: subprocess.Popen[bytes], number: int) -> None:
    if signal.Signals(number).name in _FORWARDED or not _has_the_terminal():
        child.send_signal(number)


def _has_the_terminal() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
