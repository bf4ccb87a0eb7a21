"""The record of what safeops did: one event per kind, op and call site, with a count."""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from typing import Callable

from safeops._core.errors import SafeOpsWarning
from safeops._core.location import Line

logger = logging.getLogger("safeops")
logger.addHandler(logging.NullHandler())

# The innermost launcher first: torchrun under Slurm sets both, and Slurm then counts nodes.
_RANK_VARIABLES = (
    "RANK",
    "RANK_ID",  # MindSpore on Ascend
    "MS_NODE_ID",  # msrun
    "PADDLE_TRAINER_ID",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)


class _Progress:
    """Where in the job this process is. The backends' optimizer hooks count the steps."""

    def __init__(self) -> None:
        self.step = 0
        self._rank: int | None = None

    @property
    def rank(self) -> int:
        """What a backend set, else what the launcher says. Read late, since scripts set `RANK` themselves."""
        if self._rank is not None:
            return self._rank
        texts = (os.environ.get(variable, "").strip() for variable in _RANK_VARIABLES)
        return next((int(text) for text in texts if text.isdecimal()), 0)

    @rank.setter
    def rank(self, rank: int | None) -> None:
        self._rank = rank


progress = _Progress()


@dataclasses.dataclass
class Event:
    kind: str
    """One of fault, rewrite, fallback, hold, skip and suspect."""
    op: str
    where: str
    count: int
    message: str
    """What happened the first time."""
    _setting: str = dataclasses.field(default="", repr=False)


_events: dict[tuple[str, str, Line], Event] = {}


def record(kind: str, op: str, line: Line, describe: Callable[[], str], *, setting: str, asked: bool = False) -> None:
    """Count an event. Its first time at a call site is logged, and warns unless it was asked for or raises.

    `describe` is called only when the text is needed. `setting` is what a user would change.
    """
    event = _events.get((kind, op, line))
    if event is not None:
        event.count += 1
        return
    repeated = any(key[:2] == (kind, op) for key in list(_events))
    event = _events[kind, op, line] = Event(kind, op, str(line), 1, describe(), setting)
    if asked:
        if not repeated:
            logger.info("%s", event.message)
    elif kind == "fault":
        logger.error("%s", event.message)
    else:
        logger.warning("%s", event.message)
        warnings.warn_explicit(event.message, SafeOpsWarning, line.file, line.number)


def snapshot() -> list[Event]:
    return [dataclasses.replace(event) for event in list(_events.values())]


def clear() -> None:
    _events.clear()
