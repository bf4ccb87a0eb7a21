"""Mixed precision on the device: the common part of CUDA's lists of ops to cast."""

from __future__ import annotations

import functools
from typing import Any

import torch

from safeops.testing._torch import defects

_KEY = "AutocastPrivateUse1"
_LOWER = (
    "addbmm addmm addmv baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "convolution einsum linear matmul mm mv prelu scaled_dot_product_attention"
)
_FLOAT32 = (
    "binary_cross_entropy_with_logits cdist cosine_similarity cumprod cumsum exp expm1 group_norm huber_loss "
    "kl_div l1_loss layer_norm log log10 log1p log2 log_softmax logsumexp mse_loss nll_loss nll_loss2d pow "
    "prod reciprocal rsqrt smooth_l1_loss softmax softplus sum"
)
_libraries: list[Any] = []  # registrations end when their Library is collected


def install(device: str) -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((everything, aten))
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_LOWER, None), (_FLOAT32, torch.float32)):
        for name in names.split():
            for op in map(defects.find, defects.overloads(f"aten::{name}")):
                if not op._schema.is_mutable:
                    aten.impl(op, functools.partial(_run, op, device, dtype), _KEY)


def _run(op: Any, device: str, dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [cast(item) for item in value]
        eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_cpu
        if eligible and value.dtype != torch.float64:
            return value.to(dtype or torch.get_autocast_dtype(device))
        return value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return op(*cast(args), **kwargs)
