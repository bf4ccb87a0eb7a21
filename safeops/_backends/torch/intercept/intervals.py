"""What a traced graph shows of an index before it runs: its least and greatest values, and which others equal it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from safeops._backends.torch.adapter import BACKEND

Interval = tuple[Any, Any]
"""The least value and the greatest, either of which may be a symbolic size, or None if it is not known."""

_UNKNOWN: Interval = (None, None)
_VIEWS = frozenset("alias clone expand permute select slice squeeze unsqueeze view _unsafe_view".split())  # noqa: SIM905
_DEPTH = 16


def _name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", ""))


def identity(value: Any) -> object:
    """The same for two nodes that are the same view of one tensor, as when each layer makes its own."""
    if isinstance(value, (list, tuple)):
        return tuple(map(identity, value))
    if isinstance(value, Node) and _name(value) in _VIEWS:
        return value.target, identity(value.args)
    return value


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _number(argument: Any) -> Any:
    value = _value(argument)
    return value if isinstance(value, (int, torch.SymInt)) else None


def of(node: Any, depth: int = _DEPTH) -> Interval:
    if _number(node) is not None:
        return _number(node), _number(node)
    if not isinstance(node, Node) or node.op != "call_function" or not depth:
        return _UNKNOWN
    name, args, value = _name(node), node.args, _value(node)
    # Arithmetic in a narrower type may wrap around.
    types = (torch.int64, torch.int32) if name in _VIEWS or name.startswith("clamp_") else (torch.int64,)
    if not isinstance(value, torch.Tensor) or value.dtype not in types:
        return _UNKNOWN
    if node.target is operator.getitem:
        return _positions(args[0]) if args[1] == 1 else _UNKNOWN
    if name in _VIEWS or name in ("convert_element_type", "repeat"):
        return of(args[0], depth - 1)
    if name == "iota" and node.kwargs["step"] == 1:
        start = _number(node.kwargs["start"])
        return start, start + _number(args[0]) - 1
    if name == "full":
        return of(args[1])
    if name == "remainder" and _number(args[1]) is not None and BACKEND.surely(_number(args[1]) > 0):
        return 0, _number(args[1]) - 1
    if name in ("argmax", "argmin"):
        return _positions(node)
    if name in ("abs", "neg"):
        return _signed(name, of(args[0], depth - 1))
    if name == "div" and node.kwargs.get("rounding_mode") == "floor":
        (least, most), divisor = of(args[0], depth - 1), _number(args[1])
        is_known = least is not None and most is not None and divisor is not None and BACKEND.surely(divisor > 0)
        return (least // divisor, most // divisor) if is_known else _UNKNOWN
    if name == "sub" and not node.kwargs:
        return _combined("add", of(args[0], depth - 1), _signed("neg", of(args[1], depth - 1)))
    if name in ("add", "clamp_min", "clamp_max") and not node.kwargs:
        return _combined(name, of(args[0], depth - 1), of(args[1], depth - 1))
    return _UNKNOWN


def _signed(name: str, interval: Interval) -> Interval:
    least, most = interval
    if least is None or most is None:  # the least int64 is its own negative
        return _UNKNOWN
    return (-most, -least) if name == "neg" else (0, torch.sym_max(-least, most))


def _combined(name: str, first: Interval, second: Interval) -> Interval:
    def both(combine: Any, end: int) -> Any:
        return None if first[end] is None or second[end] is None else combine(first[end], second[end])

    if name == "add":
        return (
            (both(operator.add, 0), both(operator.add, 1))
            if all(end is not None for end in (*first, *second))
            else _UNKNOWN
        )
    if name == "clamp_min":
        return second[0], both(torch.sym_max, 1)
    return both(torch.sym_min, 0), second[1]


def _positions(node: Any) -> Interval:
    """For an op that returns positions along a dimension of its input."""
    name = _name(node)
    if name not in ("argmax", "argmin", "max", "min", "sort", "topk"):
        return _UNKNOWN
    tensor, place = _value(node.args[0]), 2 if name == "topk" else 1
    dim = (
        node.args[place] if len(node.args) > place else node.kwargs.get("dim", -1 if name in ("sort", "topk") else None)
    )
    return 0, (tensor.numel() if dim is None or not tensor.dim() else tensor.shape[dim]) - 1
