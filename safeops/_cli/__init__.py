"""The `safeops` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments)`, which returns the
exit status: 0 is fine, 1 is a problem found, 2 is a wrong call.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import safeops
from safeops._core.errors import ConfigError
from safeops._core.terminal import inert

_COMMANDS = {
    "run": "run a command with every Python process in it guarded",
    "list": "show which ops and patches are active, and why the others are skipped",
    "build": "build torch's native checks now, instead of at their first use on a GPU",
    "demo": "train a small detector on a simulated faulting device, without safeops and with it",
    "doctor": "check the installation: drivers, toolkits, libraries and frameworks",
    "probe": "test a device's kernels against the CPU, and write patches for the bad ones",
    "explain": "read a crash log and say what to try next, or sum up a report",
    "replay": "show a saved bad input and reproduce its error",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(inert(message))  # it may quote the files that a shell's pattern matched


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else [*argv]  # not `list`, which the subcommand of that name hides
    parser = _Parser(prog="safeops", description="Guard fragile accelerator ops.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"safeops {safeops.__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        # argparse would take the job's own `--d` for an unclear abbreviation of one of run's flags.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=name != "run")
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a path's or log's characters
    try:
        status: int = module.run(arguments)
        sys.stdout.flush()
    except ConfigError as error:
        print(f"safeops: {inert(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
