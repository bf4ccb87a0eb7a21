"""`safeops build`: build torch's native checks now, as an image's build step would. It needs no GPU."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os

from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops._core.evidence import console
from safeops._core.runtime import scopes
from safeops._core.runtime.state import state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError("the native checks are for torch, which is not installed.")
    for variable in [variable for variable in os.environ if variable.startswith("SAFEOPS_")]:
        del os.environ[variable]  # the image's settings are for its jobs, and may turn safeops off
    torch = importlib.import_module("torch")
    try:
        scopes.enable({"native": "on"})
    except ConfigError:
        console.say(f"safeops: cannot build, because {state.status['torch', catalog.NATIVE]}.")
        return 1
    from safeops._backends.torch.native.cache import Cache

    print(f"The native checks for torch {torch.__version__} are built and tested, in {str(Cache().folder)!r}.")
    return 0
