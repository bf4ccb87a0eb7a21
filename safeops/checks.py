"""What `safeops.checked` can declare about a parameter.

    @safeops.checked(ids=checks.index("table"), cu_seqlens=checks.offsets("q"))
    def attend(table, ids, q, cu_seqlens): ...

A call in which the checked argument or `into` is None is not checked.
"""

from __future__ import annotations

from collections.abc import Iterable as _Iterable

from safeops._core.checks import parameters as _parameters

__all__ = ["index", "offsets", "within"]


def index(
    into: str | int, dim: int | str = 0, negative: bool = False, ignore: int | str | _Iterable[int | str] = ()
) -> _parameters.ParameterCheck:
    """The values are positions along `dim` of the parameter `into`, or below it if it is a number.

    With `negative` they may count from the end. The values in `ignore`, such as padding, are allowed too. `dim` and
    an item of `ignore` may also be the name of the parameter that holds it.
    """
    return _parameters.index(into, dim, negative, ignore)


def offsets(into: str | int, dim: int | str = 0) -> _parameters.ParameterCheck:
    """The values start at 0, never fall, and end within the size that `into` and `dim` give, as for `index`."""
    return _parameters.offsets(into, dim)


def within(low: float, high: float) -> _parameters.ParameterCheck:
    """The values lie in [low, high], and are not NaN."""
    return _parameters.within(low, high)
