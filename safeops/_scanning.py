"""`safeops.scan` and `safeops.without`. What they need is imported when they are first called."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Callable

from safeops._core import settings
from safeops._core.catalog import FRAMEWORKS
from safeops._core.errors import BadInputError, ConfigError

if TYPE_CHECKING:
    from safeops._causes.scan.scanners import Scanner


def _scanners() -> Iterator[Scanner]:
    loaded = (name for name in FRAMEWORKS if hasattr(sys.modules.get(name), "Tensor"))
    return (importlib.import_module(f"safeops._backends.{name}.training.scanning").SCANNER for name in loaded)


def scan(
    loader: Any, step: Callable[[Any], Any], *, report: str | os.PathLike[str] | None = None, backward: bool = False
) -> dict[Any, BadInputError]:
    """Call `step(batch)` on all of a loader's data, guarded, and return each bad row's error by its index.

    A result that is not finite is a fault too. With `backward`, so is a gradient of the loss that `step` returns.
    `report` is a file that gets each row as it is found. The models, the loader and the random streams stay as they
    were. If several batches in a row fail through no row's doing, their error is raised.
    """
    from safeops._causes.scan.scanning import Scan

    if settings.switched_off():
        raise ConfigError("scan: SAFEOPS_MODE=off turns off the checks that it needs. Unset it for the scan.")
    if not callable(step):
        raise ConfigError(f"scan: step must be a function of a batch, got {type(step).__name__}.")
    path = settings.parse_options({"report": report}).get("report")
    for scanner in _scanners():
        if (source := scanner.rows_of(loader)) is not None:
            return Scan(scanner, source, path).run(step, backward)
    kinds = "torch's or Paddle's DataLoader, or a MindSpore dataset"
    raise ConfigError(f"scan: expected {kinds}, got {type(loader).__name__}.")


def without(dataset: Any, rows: Iterable[Any] | str | os.PathLike[str]) -> Any:
    """The dataset less some rows: a scan's result, any other indices, or the report of a scan or a `skip` run.

    Indices count under any `Subset`. The dataset itself is not changed.
    """
    from safeops._causes.scan import leaving_out, unwanted

    return leaving_out.without(dataset, unwanted.Unwanted(rows), _scanners())
