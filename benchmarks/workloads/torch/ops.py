"""Single calls of PyTorch's ops."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from benchmarks.workloads import SIZES, WIDTH, Case, described, inputs
from safeops._doctor.probe.torch_kit import KIT


def _inputs(size: int, device: str) -> SimpleNamespace:
    return inputs(size, lambda array: torch.tensor(array).to(device))


def guarded(device: str) -> Iterator[Case]:
    return described.guarded(KIT, device)


def unguarded(device: str) -> Iterator[Case]:
    x, layer = _inputs(SIZES[0], device), torch.nn.Linear(WIDTH, WIDTH).to(device)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: x.values.softmax(1))
    yield Case("a linear layer", lambda: layer(x.values))


def _writes(x: SimpleNamespace) -> Iterator[Case]:
    table, flat, chosen = x.table.clone(), x.flat.clone(), x.flat[x.mask]
    yield Case("x[i] = v", lambda: table.__setitem__(x.rows, x.values))
    yield Case("x[i, j] = v", lambda: table.__setitem__((x.rows, x.labels), x.flat))
    yield Case("x[mask] = v", lambda: flat.__setitem__(x.mask, chosen))
    yield Case("index_put_, accumulating", lambda: table.index_put_((x.rows,), x.values, accumulate=True))


def rewritten(device: str) -> Iterator[Case]:
    for size in SIZES:
        yield from (case._replace(size=size) for case in _writes(_inputs(size, device)))


def sent_to_host(device: str) -> Iterator[Case]:
    return (case for case in guarded(device) if case.name in ("index_put", "index", "gather", "embedding", "nms"))
