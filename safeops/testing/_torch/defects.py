"""Which kernels an op's name stands for."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops.testing._torch import memory

_NLL = "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"
_ATEN = {
    "index_put": "_index_put_impl_",
    "index": "index",
    "gather": "gather",
    "scatter": "scatter scatter_",
    "scatter_add": "scatter_add scatter_add_",
    "scatter_reduce": "scatter_reduce scatter_reduce_",
    "index_select": "index_select",
    "index_add": "index_add index_add_",
    "index_copy": "index_copy index_copy_",
    "index_fill": "index_fill_",
    "take": "take",
    "put": "put_",
    "masked_scatter": "masked_scatter_",
    "embedding": "embedding embedding_dense_backward embedding_renorm_",
    "embedding_bag": "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward "
    "_embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward",
    "one_hot": "one_hot",
    "nll_loss": _NLL,
    "cross_entropy": _NLL,
    "binary_cross_entropy": "binary_cross_entropy binary_cross_entropy_backward",
    "multinomial": "multinomial",
    "ctc_loss": "_ctc_loss _ctc_loss_backward",
    "nonzero": "nonzero",
    "masked_select": "masked_select",
    "bernoulli": "bernoulli bernoulli_",
    "poisson": "poisson",
    "normal": "normal normal_",
    "repeat_interleave": "repeat_interleave",
    "max_unpool": "max_unpool2d max_unpool3d",
    "fractional_max_pool": "fractional_max_pool2d fractional_max_pool3d",
    "multi_margin_loss": "multi_margin_loss multi_margin_loss_backward",
    "multilabel_margin_loss": "multilabel_margin_loss_forward multilabel_margin_loss_backward",
    "segment_reduce": "segment_reduce _segment_reduce_backward",
    "grid_sample": "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward",
    "pack_padded_sequence": "_pack_padded_sequence",
    "sparse_compressed_tensor": "_validate_compressed_sparse_indices",
    "_grouped_mm": "_grouped_mm",
    "_assert_async": "_assert_async",
}
KERNELS = {
    **{op: [f"aten::{kernel}" for kernel in kernels.split()] for op, kernels in _ATEN.items()},
    **{
        op: [f"torchvision::{op}", f"torchvision::_{op}_backward"]
        for op in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    },
    "nms": ["torchvision::nms"],
}


def has_kernel(overload: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key))


def find(overload: str) -> Any:
    """The op with a name such as `aten::add.Tensor`."""
    namespace, _, rest = overload.partition("::")
    name, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant or "default")


def overloads(kernel: str) -> list[str]:
    """The dispatcher's names for the forms of a kernel such as `aten::add`."""
    names = (f"{kernel}.{s.overload_name}".rstrip(".") for s in torch._C._jit_get_schemas_for_operator(kernel))
    return [name for name in names if torch._C._dispatch_has_kernel(name)]


def resolve(declared: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Map each affected kernel to its defect, given the op names declared for each defect."""
    defects: dict[str, str] = {}
    for defect, names in declared.items():
        for name in names.split(",") if isinstance(names, str) else names:
            for kernel in _kernels(str(name).strip(), defect):
                if defects.setdefault(kernel, defect) != defect:
                    raise ConfigError(f"{name!r} cannot be both {defects[kernel]} and {defect}")
    return defects


def _kernels(name: str, defect: str) -> list[str]:
    plain = name.lower()
    qualified = catalog.kernel_name(plain if "::" in plain else f"aten::{plain}") or "::"
    namespace, _, base = qualified.partition("::")
    if base in KERNELS and ("::" not in plain or KERNELS[base][0].startswith(namespace)):
        return KERNELS[base]
    if namespace == "torchvision" and importlib.util.find_spec(namespace):
        importlib.import_module(namespace)  # its ops exist only once it is loaded
    forms = [kernel for kernel in (qualified, f"{qualified}_") if base and overloads(kernel)]
    if not forms:
        known = {overload.partition(".")[0] for overload in torch._C._dispatch_get_all_op_names()}
        if "::" not in plain:
            known = {*KERNELS, *(kernel.removeprefix("aten::") for kernel in known)}
        raise ConfigError(f"{defect}: unknown op {name!r}.{catalog.suggestion(plain, known)}")
    if all(is_only_composed(overload) for overload in overloads(forms[0])):
        raise ConfigError(f"{defect}: {name!r} has no kernel on any device; name an op that torch builds it from")
    if any(find(overload).is_view or overload in memory.METADATA for overload in overloads(forms[0])):
        raise ConfigError(f"{defect}: {name!r} only makes a view, and launches no kernel")
    return forms


def is_only_composed(overload: str) -> bool:
    """Whether torch replaces the op by others before it reaches any device, as it does `matmul`."""
    return has_kernel(overload, "CompositeImplicitAutograd") and not has_kernel(overload, "CPU")
