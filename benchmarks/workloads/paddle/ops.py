"""Single calls of Paddle's ops."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
import paddle.nn.functional as F

from benchmarks.workloads import SIZES, WIDTH, Case, described, inputs
from safeops._doctor.probe.paddle_kit import KIT


def guarded(device: str) -> Iterator[Case]:
    return described.guarded(KIT, device)


def unguarded(device: str) -> Iterator[Case]:
    x, layer = inputs(SIZES[0], paddle.to_tensor), paddle.nn.Linear(WIDTH, WIDTH)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: F.softmax(x.values))
    yield Case("a linear layer", lambda: layer(x.values))
