"""What is timed. A workload, such as `torch.dlrm:step`, is a function that takes a device and yields cases.

Each framework's package has `select(device)`, which returns its own name for the device, and `synchronizer(device)`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

SIZES = (64, 2_048, 65_536)
NMS_SIZES = (64, 256, 1_024)  # its time is quadratic
ROWS, WIDTH = 1_000, 16


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    check: Callable[[], object] | None = None  # the condition of the `assert` that a careful user would write
    size: int | None = None  # indices, labels or boxes


def within(values: Any, end: int) -> bool:
    return bool(values.min() >= 0 and values.max() < end)


def inputs(size: int, tensor: Callable[[np.ndarray], Any]) -> SimpleNamespace:
    """The same valid input in every framework, with `size` indices, for the calls that are no op's sample."""
    random = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return random.uniform(0.1, 0.9, shape).astype(np.float32)

    arrays = {
        "table": floats(ROWS, WIDTH),
        "values": floats(size, WIDTH),
        "flat": floats(size),
        "rows": random.integers(0, ROWS, size),
        "labels": random.integers(0, WIDTH, size),
        "mask": floats(size) > 0.5,
    }
    return SimpleNamespace(**{name: tensor(array) for name, array in arrays.items()})
