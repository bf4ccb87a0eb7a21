"""Which of an Ascend's two processors would run an `index_put`: the AI Core, or the AI CPU, where it has faulted.

This follows `IsAiCPUSupport` and its kin in `index/index_put_v2/op_api/aclnn_index_put_impl.cpp` of
github.com/hicann/ops-nn. Whatever cannot be told without a host sync counts as the AI CPU.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND, MASK_TYPES
from safeops._backends.torch.remedies import index_put
from safeops._core.policy import chips
from safeops._core.runtime import hardware

# A bare `Ascend910B` is a bin of the first 910. The later chip that people call the 910B has a digit after it.
_SECOND_GENERATION = ("Ascend910B[1-9]*", "Ascend910_93*")
_EDGE = ("Ascend310B*",)
_NEWEST = ("Ascend950*",)

_EDGE_TYPES = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool})
_CORE_TYPES = _EDGE_TYPES | {torch.int8}
_ALL_CORE_TYPES = _CORE_TYPES | {torch.int64, torch.uint8}  # before the 950, the others only in small writes
_MOST_DIMS = 7
_MOST_POSITIONS = 40_000_000  # the limit falls from 60 million to about this as indices are added
_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW
# The routing below is that of aclnn. With an older torch, torch_npu may have only its earlier kernels.
_HAS_ACLNN = internals.RELEASE >= (2, 1)


def compiles_kernels() -> bool:
    """Whether torch_npu is in JIT-compile mode, where it runs its earlier kernels. A program may switch at any time."""
    is_off = getattr(getattr(torch, "npu", None), "is_jit_compile_false", None)
    return is_off is None or not is_off()


def may_use_ai_cpu(
    tensor: Tensor, indices: index_put.Indices, values: Tensor, accumulate: bool = False, *_: Any, **__: Any
) -> bool:
    found = hardware.chips_of(BACKEND, tensor.device.type)
    if not (_HAS_ACLNN and chips.all_match(found, (*_SECOND_GENERATION, *_EDGE, *_NEWEST))) or compiles_kernels():
        return True
    by_dim = index_put.by_dimension(tensor, indices)
    if not by_dim or tensor.dtype not in _ALL_CORE_TYPES or values.dim() > _MOST_DIMS:
        return True
    given = list(by_dim.values())
    if max(index.numel() for index in given) > _MOST_POSITIONS or _has_private_format([tensor, values, *given]):
        return True
    if chips.all_match(found, _NEWEST):
        return False
    if len(given) > 1 and any(index.dtype in MASK_TYPES or index.shape != given[0].shape for index in given):
        return True
    start, end = min(by_dim), max(by_dim) + (given[-1].dim() if given[-1].dtype in MASK_TYPES else 1)
    if len(given) > 1 and end - start != len(given):
        return True
    if tensor.dtype in (_CORE_TYPES if chips.all_match(found, _SECOND_GENERATION) else _EDGE_TYPES):
        return False
    return not _is_small(tensor, given[0].numel(), start, end)


def _is_small(tensor: Tensor, positions: int, start: int, end: int) -> bool:
    """Whether the AI Core takes a write of a type that it has no atomic instruction for."""
    row = math.prod(tensor.shape[end:])
    if positions > 100 or max(row, row * math.prod(tensor.shape[:start])) > 128:
        return False
    return row > 100 or (row <= 70 and tensor.numel() <= 5_400_000)


def _has_private_format(tensors: Sequence[Tensor]) -> bool:
    """A tiled layout, as a convolution may give, sends a call to the earlier kernels whatever the mode."""
    format_of = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
    on_device = (tensor for tensor in tensors if tensor.device.type != "cpu")
    return format_of is not None and any(int(format_of(tensor)) not in _PLAIN_FORMATS for tensor in on_device)
