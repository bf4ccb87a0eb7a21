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

_STARTUP = Path(__file__).resolve().parent / "startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "safeops run [FLAG...] COMMAND..."
    parser.epilog = "Put the flags before the command. Each sets a variable for it, as --mode sets SAFEOPS_MODE."
    for name, setting in settings.TABLE.items():
        summary = setting.help.replace("%", "%%")
        parser.add_argument(_flag(name), action="append", metavar=setting.placeholder, help=summary)
        if "_" in name:  # as the keyword is spelled
            parser.add_argument(f"--{name}", action="append", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="such as: python train.py")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("run needs a command, as in: safeops run python train.py")
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        command = [sys.executable, *command]
    _export_flags(arguments)
    environment = dict(os.environ)
    if Policy(settings.from_environment()).mode.guards:  # a wrong setting fails here, once, and not in each child
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    try:
        return _become(command, environment)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot run {command[0]}: {getattr(error, 'strerror', error)}") from None


def _export_flags(arguments: argparse.Namespace) -> None:
    given = {name: texts for name in settings.TABLE if (texts := getattr(arguments, name))}
    if given and settings.switched_off():
        print("safeops: SAFEOPS_MODE=off is set, so the flags are ignored and nothing is guarded.", file=sys.stderr)
        return
    for name, texts in given.items():
        os.environ[settings.variable_of(name)] = settings.as_variable(name, texts, _flag(name))


def _become(command: list[str], environment: dict[str, str]) -> int:
    """The command takes over this process, so schedulers, terminals and debuggers deal with the job alone."""
    if sys.platform == "win32":  # there a process cannot be replaced, and the console signals the job itself
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        return subprocess.call(command, env=environment, close_fds=False)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
