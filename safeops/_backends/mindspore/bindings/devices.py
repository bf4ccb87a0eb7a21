"""Where MindSpore's kernels for one device take other indices than the rest. Each source is a function's docstring."""

from __future__ import annotations

from mindspore import ops

from safeops._backends.mindspore.adapter import records_gradient
from safeops._core.checks import ranges
from safeops._core.checks.ranges import Change, DeviceRange


def _on(devices: str, change: Change, source: str) -> tuple[DeviceRange, ...]:
    return tuple(DeviceRange(device, change, f"mindspore.{source}") for device in devices.split())


# 2.0 documents `[-s, s)` for the scatters along an axis, and builds `scatter` itself on `tensor_scatter_elements`.
_OLD_SCATTERS = "[-s, s)" in (ops.tensor_scatter_elements.__doc__ or "")
# A gradient runs another kernel on the same indices, and that one may take fewer.
_DROPPED = ranges.only_if(lambda *_, **__: not records_gradient(), ranges.PastTheEnd)
_FROM_START_IN_TRAINING = ranges.only_if(lambda *_, **__: records_gradient(), ranges.from_start)

# The CPU's kernels count from the end, whatever the docstrings say. On Ascend a -1 has faulted `Gather`.
GATHER = _on("npu cuda", ranges.from_start, "ops.gather")
GATHER_ELEMENTS = _on("npu", _FROM_START_IN_TRAINING, "ops.gather_elements")
INDEX_SELECT = _on("npu cuda", ranges.from_start, "mint.index_select")
SCATTER = () if _OLD_SCATTERS else _on("npu cuda", ranges.from_start, "ops.scatter")
# The docstring promises the drop on Ascend too, but the AI CPU's kernel fails on such an index:
# index/scatter_elements/op_kernel_aicpu in github.com/hicann/ops-nn.
SCATTER_ELEMENTS = (
    ()
    if _OLD_SCATTERS
    else (
        *_on("npu cuda", ranges.from_start, "ops.tensor_scatter_elements"),
        *_on("cpu cuda", _DROPPED, "ops.tensor_scatter_elements"),
    )
)
TENSOR_SCATTER = _on("cuda", _DROPPED, "ops.tensor_scatter_add, and its kin for sub, mul, div, max and min")
