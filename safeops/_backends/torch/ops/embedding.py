"""Guards for table lookups and one-hot encoding."""

from __future__ import annotations

import torch

from safeops._core.checks import ranges
from safeops._core.checks.declarations import Check, Checks, Size, along, elements, number
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import DeviceRange

_ANY_FIRST_OFFSET = DeviceRange(
    "cuda",
    ranges.changed("offsets", any_start=True),
    "aten/src/ATen/native/cuda/EmbeddingBag.cu in github.com/pytorch/pytorch, which starts the first bag at 0",
)
_RENORM_FROM_END = DeviceRange("cuda", ranges.changed("input", negative=True), "github.com/pytorch/pytorch/pull/183998")
_RENORM_WRAPS = torch.__version__ >= "2.14"  # before that change, the kernel writes in front of the table
_ZEROS_FOR_ANY_LABEL = DeviceRange(
    "npu", ranges.unchecked, "math/one_hot/docs/aclnnOneHot.md in github.com/hicann/ops-math", chips=("Ascend*",)
)


def _bags(parameters: str, rows: Size, backward: bool = False) -> Guard:
    ids, starts = Check("id", "input", rows, rows="offsets"), Check("offset", "offsets", elements("input"))
    return Guard("embedding_bag", Checks(parameters, ids, starts), ranges=(_ANY_FIRST_OFFSET,), backward=backward)


_LOOKUP = Checks("weight input", Check("id", "input", along("weight")))

GUARDS = {
    "embedding": Guard("embedding", _LOOKUP, cpu_checks=True),
    "embedding_renorm_": Guard("embedding", _LOOKUP, ranges=(_RENORM_FROM_END,) if _RENORM_WRAPS else ()),
    "embedding_dense_backward embedding_sparse_backward": Guard(
        "embedding", Checks("grad input rows", Check("id", "input", number("rows"))), backward=True
    ),
    "_embedding_bag _embedding_bag_forward_only": _bags("weight input offsets", along("weight")),
    "_embedding_bag_backward": _bags("grad input offsets bags sizes maxima rows", number("rows"), backward=True),
    "_embedding_bag_per_sample_weights_backward": _bags("grad weight input offsets", along("weight"), backward=True),
    "one_hot": Guard(
        "one_hot",
        Checks("input classes", Check("label", "input", number("classes")), classes=-1),
        ranges=(_ZEROS_FOR_ANY_LABEL,),
        cpu_checks=True,
    ),
}
