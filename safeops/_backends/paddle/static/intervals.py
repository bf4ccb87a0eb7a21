"""The least and the greatest value that an index can have, as far as the ops that made it tell."""

from __future__ import annotations

from collections.abc import Container
from typing import Optional

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.static import ir

Interval = Optional[tuple[int, int]]

# Each value of the result is one of the first operand's.
_REARRANGING = {
    *("assign", "broadcast_to", "concat", "expand", "expand_as", "flatten", "flip", "reshape", "roll", "slice"),
    *("squeeze", "stack", "strided_slice", "tile", "transpose", "unsqueeze"),
}
# The result that holds positions. On an accelerator, NaN in the input can make these return anything.
_POSITIONS = {"argmax": 0, "argmin": 0, "argsort": 1, "topk": 1}
_EXACT = 2**24  # some of these kernels compute in float32
_DEEPEST = 32


class Intervals:
    def __init__(self, written: Container[int], on_cpu: bool) -> None:
        self._written, self._on_cpu = written, on_cpu
        self.known: dict[int, Interval] = {}

    def of(self, value: ir.Value, depth: int = 0) -> Interval:
        key = value.hash()
        if key not in self.known:
            is_fixed = depth < _DEEPEST and ir.storage(value).hash() not in self._written
            found = self._derive(value, depth + 1) if is_fixed else None
            self.known[key] = found if found and -_EXACT < found[0] <= found[1] < _EXACT else None
        return self.known[key]

    def _derive(self, value: ir.Value, depth: int) -> Interval:
        op = value.get_defining_op()
        name = ir.kernel(op)
        if value.dtype == paddle.bool:
            return 0, 1
        if op is None or value.dtype not in tensors.INDEX_TYPES:
            return None
        inputs = op.operands_source()
        if name in ("full", "assign_value", "assign_value_"):
            numbers = op.attrs()["values"] if name != "full" else [op.attrs()["value"]]
            return (int(min(numbers)), int(max(numbers))) if numbers else None
        if name == "arange":
            start, end, step = map(ir.constant, inputs)
            return (int(start), int(end) - 1) if _are_whole(start, end, step) and step > 0 else None
        if name == "clip":
            low, high = map(ir.constant, inputs[1:])
            return (int(low), int(high)) if _are_whole(low, high) else None
        if _POSITIONS.get(name) == value.index() and self._on_cpu:
            axis = op.attrs()["axis"] if "axis" in op.attrs() else ir.constant(inputs[1])
            is_known = axis is not None and inputs[0].shape and not op.attrs().get("flatten")
            return (0, inputs[0].shape[int(axis)] - 1) if is_known else None
        if name in _REARRANGING or name in ("cast", "where"):
            sources = inputs[1:] if name == "where" else ir.unpacked(inputs[0])
            parts = [self.of(source, depth) for source in sources if source.is_dense_tensor_type()]
            spans = [part for part in parts if part]
            is_known = spans and len(spans) == len(sources)
            return (min(low for low, _ in spans), max(high for _, high in spans)) if is_known else None
        if name == "scale" and (own := self.of(inputs[0], depth)) and op.attrs()["bias_after_scale"]:
            factor, bias = ir.constant(inputs[1]), op.attrs()["bias"]
            ends = sorted(int(end * factor + bias) for end in own) if _are_whole(factor, bias) else None
            return ends and (ends[0], ends[1])  # type: ignore[return-value]
        if name == "add" and (left := self.of(inputs[0], depth)) and (right := self.of(inputs[1], depth)):
            return left[0] + right[0], left[1] + right[1]
        return None


def _are_whole(*numbers: float | None) -> bool:
    return all(number is not None and abs(number) < _EXACT and number % 1 == 0 for number in numbers)
