"""Tell from a collate function's code whether row `k` of its batch is still sample `k`. The code is never run."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from safeops._core.samples.batches import Collation

_MOST_VISITS = 64
_REORDERS = re.compile(r"sort|shuffl|revers|randperm|permutation|flip|^roll$|^topk$|^pack_|mixup|cutmix", re.I)
_JOINS = frozenset({"cat", "concat", "concatenate", "vstack", "hstack", "extend", "chain", "from_data_list"})
_TRANSPOSES = frozenset({"pad_sequence", "t", "T", "transpose", "permute", "swapaxes"})
# Their functions count by name alone. Their collators keep the samples' order, and put the batch first.
_ORDERLY = frozenset({"torch", "paddle", "numpy", "transformers", "ultralytics"})


def of(collate: Any, stackers: tuple[Any, ...]) -> Collation:
    if any(collate is stacker for stacker in stackers):
        return Collation()
    names: set[str] = set()
    seen, waiting = {id(collate): collate}, [collate]
    while waiting and len(seen) < _MOST_VISITS:
        for part in _parts(waiting.pop(0), names):
            if (callable(part) or isinstance(part, staticmethod)) and id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)
    reorders = bool(waiting) or any(map(_REORDERS.search, names))
    return Collation(True, reorders, not _JOINS.isdisjoint(names), not _TRANSPOSES.isdisjoint(names))


def _parts(value: Any, names: set[str]) -> Iterator[Any]:
    """What a call of `value` may call in turn. The names that its own code uses are added to `names`."""
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield value.__func__
        yield from _members(value.__self__, names)
    elif isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, FunctionType):
        if _is_orderly(value):
            return
        used = _names_in(value.__code__)
        names |= used
        for found in (*map(value.__globals__.get, used), *inspect.getclosurevars(value).nonlocals.values()):
            yield from map(vars(found).get, used) if isinstance(found, ModuleType) else [found]
    elif not isinstance(value, type):
        yield from _members(value, names)


def _members(value: Any, names: set[str]) -> Iterator[Any]:
    """An object's methods, and the callables that it holds, such as the collator that it wraps."""
    kind = value if isinstance(value, type) else type(value)
    names.add(kind.__name__)
    yield from getattr(value, "__dict__", {}).values()
    for base in kind.__mro__[:-1]:
        if not _is_orderly(base):
            yield from (member for member in vars(base).values() if isinstance(member, (FunctionType, staticmethod)))


def _is_orderly(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _ORDERLY


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    for instruction in dis.get_instructions(code):
        has_step = isinstance(instruction.argval, slice) and instruction.argval.step is not None
        if has_step or (instruction.opname, instruction.arg) == ("BUILD_SLICE", 3):  # as in `samples[::-1]`
            names.add("reversed")
    return frozenset(names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
