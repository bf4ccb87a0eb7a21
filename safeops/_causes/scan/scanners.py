"""What a scan needs of a framework. Each backend's `training.scanning` has a `SCANNER`."""

from __future__ import annotations

import abc
import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable

from safeops._causes.scan.sources import RowSource
from safeops._causes.scan.unwanted import Unwanted
from safeops._core import heap
from safeops._core.backend import Backend

Gradients = Sequence[tuple[str, Any]]
"""Each with its weight's name."""


class SavedModels(abc.ABC):
    """Every model of the process as it was before the scan, which is given only a function that calls one."""

    @abc.abstractmethod
    def run(self, forward: Callable[[], Any], backward: bool) -> Gradients:
        """With `backward`, `forward` returns a loss."""

    @abc.abstractmethod
    def restore(self) -> None:
        """Put back what a forward pass changes."""

    def close(self) -> None:  # noqa: B027 - most have nothing to undo
        """Undo whatever else was done to the models for the scan."""


class Scanner(abc.ABC):
    backend: Backend

    @abc.abstractmethod
    def rows_of(self, loader: Any) -> RowSource | None:
        """None if it is no loader of this framework's."""

    @abc.abstractmethod
    def save_models(self) -> SavedModels: ...

    @abc.abstractmethod
    def random_streams_kept(self) -> AbstractContextManager[None]: ...

    def gather(self, value: Any) -> list[Any]:
        """That of every rank, in their order."""
        return [value]

    def rank(self) -> int:
        return 0

    @abc.abstractmethod
    def without(self, dataset: Any, unwanted: Unwanted) -> Any:
        """The dataset less those rows, or None if it is not this framework's."""


def instances(kind: type) -> list[Any]:
    """`gc.freeze` hides the objects that were made before it, so it is lifted for a moment."""
    was_frozen = gc.get_freeze_count()
    if was_frozen:
        gc.unfreeze()
    try:
        return heap.instances(kind)
    finally:
        if was_frozen:
            gc.freeze()
