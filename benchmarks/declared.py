"""What a declared check costs, beside a built-in guard with the same rule on the same op.

Run it as `python -m benchmarks.declared`. SAFEOPS_NATIVE chooses the path, and SAFEOPS_MODE the mode.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import safeops
from benchmarks import timing
from benchmarks.workloads import ROWS, SIZES, WIDTH
from benchmarks.workloads.torch import synchronizer
from safeops._backends.torch.intercept import mechanism
from safeops._core import catalog
from safeops._core.checks.bindings import bind
from safeops._core.runtime.state import state

TARGET = 1.1


def _kernel(table: Tensor, ids: Tensor) -> Tensor:
    """It does no work, so that the checks are as large a share of the call as they can be."""
    return table.new_empty(0)


def _op(name: str) -> Any:
    op = torch.library.custom_op(f"benchmark::{name}", _kernel, mutates_args=())
    op.register_autograd(lambda ctx, gradient: (None, None))
    return op


def variants() -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    declare = safeops.checked(ids=safeops.checks.index("table"))
    found = {
        "unguarded op": _op("unguarded"),
        "built-in guard": _op("built_in"),
        "declared op": declare(_op("declared")),
        "unguarded function": _kernel,
        "declared function": declare(_kernel),
    }
    safeops.enable()
    mechanism.install({"benchmark::built_in": bind("embedding", "table ids")})
    safeops.enable()  # this puts the native gate in front of it
    return found


def _refuses(call: Callable[..., Tensor], table: Tensor) -> bool:
    try:
        call(table, torch.tensor([ROWS], device=table.device))
        safeops.check()
    except safeops.BadIndexError:
        return True
    return False


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.declared", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args(arguments)
    calls, table = variants(), torch.ones(ROWS, WIDTH, device=options.device, requires_grad=True)
    if [name for name, call in calls.items() if _refuses(call, table) == name.startswith("unguarded")]:
        raise SystemExit("A variant did not run with the guard that its name says.")
    path = "portable" if state.status["torch", catalog.NATIVE] else "native"
    print(f"The {path} checks, on {options.device}. Times are for one call, in µs. The target is {TARGET}.\n")
    print("| Ids | Unguarded op | Built-in guard | Declared op | Declared / built-in | Added to a function |")
    print("|---|---|---|---|---|---|")
    for size in SIZES:
        ids, wait = torch.randint(ROWS, (size,), device=options.device), synchronizer(options.device)
        timers = {
            name: functools.partial(timing.seconds_per_call, functools.partial(call, table, ids), 50, wait)
            for name, call in calls.items()
        }
        seconds = timing.take_turns(timers, range(options.rounds))
        found = {name: timing.summarize(each, seconds["built-in guard"]) for name, each in seconds.items()}
        times = " | ".join(f"{found[name]['seconds'] * 1e6:.1f}" for name in list(calls)[:3])
        added = timing.summarize(seconds["declared function"], seconds["unguarded function"])["added"]
        ratio = "{ratio:.2f} ({low:.2f} to {high:.2f})".format(**found["declared op"])
        print(f"| {size:,} | {times} | {ratio} | {added * 1e6:.1f} |")


if __name__ == "__main__":
    main()
