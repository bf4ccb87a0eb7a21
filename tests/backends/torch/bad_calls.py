"""A case for each op whose rule is more than an index. Each is a function of two integers on any device.

[0, 1] is valid, and gives the same result on every run. [0, 3] is refused in the words that the case holds.
"""

from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

IMAGE = torch.nn.Parameter(torch.linspace(0, 1, 16).reshape(1, 1, 4, 4))


class Case(NamedTuple):
    op: str
    run: Callable
    said: str
    waits: bool = True  # it has a stand-in
    faults: bool = True  # unguarded, it kills a device


def data(x, *shape):
    """Values on the device of `x`, which take a gradient."""
    count = torch.Size(shape).numel()
    return torch.linspace(0.1, 0.9, count, device=x.device).reshape(shape).requires_grad_()


def asserted(x):
    torch._assert_async(x[1] < 3)
    return x + 1


def sampled(x, padding):
    grid = (1 - x).sqrt().reshape(1, 1, 1, 2) + data(x, 2) / 8
    return F.grid_sample(IMAGE.to(x.device), grid, padding_mode=padding, align_corners=False)


def segments(x, **parts):
    return torch.segment_reduce(data(x, 3), "sum", **parts)


def grouped(x, ends):
    return torch._grouped_mm(data(x, 8, 4), data(x, 2, 4, 4), ends.int())


def unpooled(x, dims):
    shape = (1, 1, *[1] * (dims - 1), 2)
    unpool = getattr(F, f"max_unpool{dims}d")
    return unpool(data(x, *shape), x.reshape(shape), [1] * dims, [1] * dims)


def compressed(x, pointers, columns):
    return torch.sparse_csr_tensor(pointers, columns, torch.ones(2, device=x.device), (1, 3)).to_dense()


CASES = {
    "bernoulli": Case("bernoulli", lambda x: torch.bernoulli(x.float()), "value 3.0 at input[1] is outside [0, 1]"),
    "bernoulli_": Case(
        "bernoulli", lambda x: torch.zeros_like(x.float()).bernoulli_(x.float()), "value 3.0 at p[1] is outside [0, 1]"
    ),
    "poisson": Case("poisson", lambda x: torch.poisson(x * (1.0 - x)), "value -6.0 at input[1] is not a number >= 0"),
    "normal": Case(
        "normal", lambda x: torch.normal(x.float(), x * (1.0 - x)), "value -6.0 at std[1] is not", faults=False
    ),
    "repeat_interleave": Case(
        "repeat_interleave",
        lambda x: data(x, 2).repeat_interleave(x + 2, output_size=5),
        "the sum of repeats is 7, but the size to fill is 5",
    ),
    "repeat_interleave, a negative count with the right sum": Case(
        "repeat_interleave",
        lambda x: data(x, 3).repeat_interleave(torch.stack([x[1], 2 - x[1], x[0] + 2]), output_size=4),
        "count -1 at repeats[1] is outside [0, 5)",
    ),
    "repeat_interleave, one count": Case(
        "repeat_interleave",
        lambda x: data(x, 2).repeat_interleave(x[1:], output_size=2),
        "the sum of repeats is 6, but the size to fill is 2",
        waits=False,
    ),
    "repeat_interleave, no size": Case(
        "repeat_interleave", lambda x: torch.repeat_interleave(2 - x), "count -1 at repeats[1]", False, False
    ),
    "max_unpool": Case(  # the public function cannot be traced
        "max_unpool",
        lambda x: torch._C._nn.max_unpool2d(data(x, 1, 1, 1, 2), x.reshape(1, 1, 1, 2), [1, 2]),
        "index 3 at indices[0, 0, 0, 1] is outside [0, 2)",
    ),
    "max_unpool1d": Case("max_unpool", lambda x: unpooled(x, 1), "is outside [0, 2)"),
    "max_unpool3d": Case("max_unpool", lambda x: unpooled(x, 3), "index 3 at indices[0, 0, 0, 0, 1] is outside [0, 2)"),
    "multi_margin_loss": Case(
        "multi_margin_loss", lambda x: F.multi_margin_loss(data(x, 2, 3), x), "label 3 at target[1] is outside [0, 3)"
    ),
    "multilabel_margin_loss": Case(
        "multilabel_margin_loss",
        lambda x: F.multilabel_margin_loss(data(x, 1, 3), F.pad(x, (0, 1), value=-1)[None]),
        "label 3 at target[0, 1] is outside [-1, 3)",
    ),
    "segment_reduce": Case(
        "segment_reduce",
        lambda x: segments(x, lengths=x + 1),
        "length 4 at lengths[1] is outside [0, 4)",
        faults=False,
    ),
    "segment_reduce, unsafe": Case(
        "segment_reduce",
        lambda x: segments(x, lengths=x.clamp(min=1), unsafe=True),
        "the sum of lengths is 4, but the size to fill is 3",
    ),
    "segment_reduce, offsets": Case(
        "segment_reduce",
        lambda x: segments(x, offsets=F.pad(x, (0, 1), value=2)),
        "step -1 at offsets[2] makes the offsets fall",
    ),
    "grid_sample": Case("grid_sample", lambda x: sampled(x, "border"), "value NaN at grid[0, 0, 0, 1] is not a number"),
    "grid_sample, reflection": Case("grid_sample", lambda x: sampled(x, "reflection"), "is not finite"),
    "pack_padded_sequence": Case(
        "pack_padded_sequence",
        lambda x: pack_padded_sequence(data(x, 3, 2), x.flip(0).cpu() + 1).data,
        "length 4 at lengths[0] is outside [1, 4)",
        faults=False,
    ),
    "sparse_coo_tensor": Case(
        "sparse_coo_tensor",
        lambda x: torch.sparse_coo_tensor(x[None], torch.ones(2, device=x.device), (3,)).coalesce().values(),
        "index 3 at indices[0][1] is outside [0, 3) for dim 0",
        False,
        False,
    ),
    "sparse_compressed_tensor": Case(
        "sparse_compressed_tensor",
        lambda x: compressed(x, x.clamp(max=1) * 2, x),
        "index 3 at col_indices[1] is outside [0, 3)",
        False,
        False,
    ),
    "_grouped_mm": Case("_grouped_mm", lambda x: grouped(x, x * 4 + 4), "offset 16 at offs[1] is outside [0, 9)"),
    "_grouped_mm, falling": Case(
        "_grouped_mm", lambda x: grouped(x, 7 + x * (2 - x)), "step -3 at offs[1] makes the offsets fall"
    ),
    "_assert_async": Case("_assert_async", asserted, "the condition is 0: no message was given"),
}
if not hasattr(torch, "_grouped_mm"):
    CASES = {name: case for name, case in CASES.items() if case.op != "_grouped_mm"}
if torch.__version__ < "1.13":
    del CASES["segment_reduce, offsets"]
