"""Run Python at the moment when the compiler knows a call's shapes, and let it choose the function to compile."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Callable

import mindspore as ms
from mindspore import ops

from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.graphs import building
from safeops._backends.mindspore.symbols import Extent, Symbol

_TensorType = type(ms.dtype.tensor_type)
_numbers = itertools.count()


class Unknown:
    """A value that is neither a tensor nor a constant."""

    def __repr__(self) -> str:
        return "a value that is not a constant"


class GraphArguments:
    """The tuple `args` of a generated function, with a `Symbol` for each tensor in it."""

    def __init__(self, inferred: dict[str, Any]) -> None:
        self.paths: dict[Symbol, str] = {}
        self.has_unknown_rank, self._knows_constants = False, not _is_untyped(inferred["shape"], inferred["dtype"])
        self.values = self._described("args", inferred["shape"], inferred["dtype"], inferred["value"])

    def _described(self, path: str, shape: Any, dtype: Any, value: Any) -> Any:
        if isinstance(dtype, (tuple, list)):
            values = value if isinstance(value, (tuple, list)) else [None] * len(dtype)
            parts = enumerate(zip(shape, dtype, values))
            return type(dtype)(self._described(f"{path}[{position}]", *part) for position, part in parts)
        if _is_untyped(shape, dtype):
            self.has_unknown_rank = True
            return Unknown()
        if not isinstance(dtype, _TensorType):
            return Unknown() if value is None and dtype is not None else value
        name = f"tensor{len(self.paths)}"
        self.has_unknown_rank |= -2 in shape
        sizes = tuple(size if size >= 0 else Extent(f"size({path}, {dim})") for dim, size in enumerate(shape))
        symbol = Symbol(name, sizes, dtype.element_type())
        is_constant = self._knows_constants and isinstance(value, ms.Tensor) and not isinstance(value, ms.Parameter)
        if is_constant and BACKEND.has_values(value):
            symbol.value = BACKEND.to_numpy(value)
        self.paths[symbol] = path
        return symbol

    def spelled(self, replaced: dict[Symbol, str]) -> list[str]:
        """An expression for each argument, with some of the tensors replaced."""

        def spell(value: Any, path: str) -> str:
            if not any(symbol in replaced for symbol in _symbols(value)):
                return path
            if isinstance(value, Symbol):
                return replaced[value]
            items = "".join(f"{spell(item, f'{path}[{position}]')}, " for position, item in enumerate(value))
            return f"[{items}]" if isinstance(value, list) else f"({items})"

        return [spell(value, f"args[{position}]") for position, value in enumerate(self.values)]

    def key(self) -> str:
        return repr([self.values, [hash(symbol.value.tobytes()) for symbol in self.paths if symbol.value is not None]])


def _is_untyped(shape: Any, dtype: Any) -> bool:
    """Whether it is, or holds, the result of code that the graph leaves to Python."""
    if isinstance(dtype, (tuple, list)):
        return any(map(_is_untyped, shape, dtype))
    return shape == [-2] and not isinstance(dtype, _TensorType)


def _symbols(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    for item in value if isinstance(value, (tuple, list)) else ():
        yield from _symbols(item)


Answer = Callable[[GraphArguments], Any]
"""From a call's arguments to the function, of `args` alone, that is compiled in its place."""


def register(answer: Answer) -> int:
    """The number by which edited code asks for this answer."""
    build, number = building.active(), next(_numbers)
    build.sites[number], build.is_edited = answer, True
    return number


class _Question(ops.PrimitiveWithInfer):  # type: ignore[misc]
    """Like a `constexpr`, but it is told the shapes and types of what is not constant.

    The plain kind is not asked at all about an untyped value. The lenient kind is, but it cannot tell constants.
    """

    def __init__(self, answer: Callable[[int, dict[str, Any]], Any], *, is_lenient: bool) -> None:
        super().__init__(f"safeops{answer.__name__}_{is_lenient}")
        self.answer = answer
        self.set_const_prim(True)
        for name in ("forbid_reuse_result", *["constexpr_prim"] * is_lenient):
            self.add_prim_attr(name, True)

    def __infer__(self, number: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
        return {"dtype": None, "shape": None, "value": self.answer(number["value"], args)}


def _answer(number: int, args: dict[str, Any]) -> Any:
    build, arguments = building.active(), GraphArguments(args)
    key = (number, arguments.key())
    if key not in build.made:  # the compiler may ask twice
        build.made[key] = build.variables.copy().run(build.sites[number], arguments)
    return build.made[key]


def _kind(number: int, args: dict[str, Any]) -> Any:
    return _lenient if _is_untyped(args["shape"], args["dtype"]) else _plain


_plain, _lenient = _Question(_answer, is_lenient=False), _Question(_answer, is_lenient=True)
_question = _Question(_kind, is_lenient=True)


def ask(number: int, *args: Any) -> Any:
    """MindSpore compiles this."""
    return _question(number, args)(number, args)(args)
