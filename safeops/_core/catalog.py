"""The names that settings, patch files, errors and events share, and how to read them as people type them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from safeops._core.errors import ConfigError

FRAMEWORKS = ("torch", "mindspore", "paddle")

OPS = (
    "index_put",
    "index",
    "gather",
    "gather_nd",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "take",
    "put",
    "masked_scatter",
    "embedding",
    "embedding_bag",
    "one_hot",
    "nll_loss",
    "cross_entropy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multinomial",
    "roi_align",
    "roi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "ctc_loss",
    "nms",
    "batched_nms",
    "multiclass_nms",
    "matrix_nms",
    "nonzero",
    "masked_select",
    "bernoulli",
    "poisson",
    "normal",
    "repeat_interleave",
    "max_unpool",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "segment_reduce",
    "grid_sample",
    "pack_padded_sequence",
    "sparse_coo_tensor",
    "sparse_compressed_tensor",
    "_grouped_mm",
    "_assert_async",
    "schedule",
)

UNREPEATABLE = frozenset(
    {"multinomial", "bernoulli", "poisson", "normal", "multiclass_nms", "matrix_nms", "_grouped_mm"}
)
"""Two sound kernels may disagree on these: they draw at random, or leave an order or a part of their result open."""

NATIVE = "native checks"
READS = "host reads"
COMPILED = "compiled"  # code and captured graphs; `disable` takes this name too
"""These three are installed like an op's guard, and have a status under these names."""

# Naming a family's head in a setting or a patch file covers its members too.
FAMILY = {
    "scatter_add": "scatter",
    "scatter_reduce": "scatter",
    "batched_nms": "nms",
    "multiclass_nms": "nms",
    "matrix_nms": "nms",
}

# These devices hold no values, or would compile a graph for each read of one.
UNREADABLE_DEVICES = frozenset({"meta", "xla", "lazy"})

_DEVICE_ALIASES = {"gpu": "cuda", "ascend": "npu"}
_KERNEL_NAME = re.compile(r"(\w+::\w+)(\.\w+)?")


def names_of(op: str) -> tuple[str, ...]:
    """Every name by which a setting can reach `op`."""
    return (op, FAMILY[op]) if op in FAMILY else (op,)


def suggestion(word: str, allowed: Iterable[str]) -> str:
    """A sentence that names the nearest allowed word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(allowed), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choice(word: str, allowed: Iterable[str], source: str) -> str:
    """`word` as one of `allowed`, whatever its case and spacing; `source` says where it was written."""
    allowed = list(allowed)
    plain = word.strip().lower()
    if plain not in allowed:
        raise ConfigError(
            f"{source}: unknown value {word!r}.{suggestion(plain, allowed)} Allowed: {', '.join(allowed)}."
        )
    return plain


def device_type(name: str) -> str:
    """The type of a device named in any framework's way: `GPU`, `cuda:0` and `cuda` are all `cuda`."""
    plain = name.partition(":")[0].strip().lower()
    return _DEVICE_ALIASES.get(plain, plain)


def kernel_name(name: str) -> str | None:
    """`aten::cumsum` for any form of it, such as `aten::cumsum_` or `aten::cumsum.out`; None for other text."""
    match = _KERNEL_NAME.fullmatch(name.strip().lower())
    if match is None:
        return None
    return match[1] if match[1].endswith("__") else match[1].removesuffix("_")


def op_name(word: str, source: str) -> str:
    """`word` as a safeops op, or as a torch op written `namespace::name`."""
    return kernel_name(word) or choice(word, (*OPS, "aten::NAME"), source)
