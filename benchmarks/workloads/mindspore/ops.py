"""Single calls of MindSpore's ops."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore as ms
from mindspore import nn, ops

from benchmarks.workloads import SIZES, WIDTH, Case, described, inputs
from benchmarks.workloads.mindspore import use_one_thread
from safeops._doctor.probe.mindspore_kit import KIT

# The CPU has no kernel for these. It builds the last one row by row, which takes seconds.
_ONLY_ON_DEVICES = ("index_copy", "put", "normal", "multilabel_margin_loss", "repeat_interleave")


def guarded(device: str) -> Iterator[Case]:
    use_one_thread()
    return described.guarded(KIT, device, _ONLY_ON_DEVICES if device == "cpu" else ())


def unguarded(device: str) -> Iterator[Case]:
    use_one_thread()
    x, layer = inputs(SIZES[0], ms.Tensor), nn.Dense(WIDTH, WIDTH)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: ops.softmax(x.values))
    yield Case("a linear layer", lambda: layer(x.values))
