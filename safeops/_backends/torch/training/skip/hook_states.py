"""The state of DDP's communication hooks, such as PowerSGD's memory of its errors, which a bad gradient spoils."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from torch import Tensor

from safeops._core import containers


def _copied(value: Any) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.detach().clone()
        if isinstance(item, dict):  # a subclass, such as a defaultdict
            twin = copy.copy(item)
            twin.update(_copied(dict(item)))
            return twin
        return copy.deepcopy(item) if isinstance(item, (np.ndarray, np.random.RandomState)) else item

    return containers.mapped(leaf, value)


def _contents(state: Any) -> dict[Any, Any]:
    if isinstance(state, (dict, list)):
        return dict(state if isinstance(state, dict) else enumerate(state))
    if isinstance(state, Tensor):
        return {"data": state.data}
    slots = [name for kind in type(state).__mro__ for name in vars(kind).get("__slots__", ())]
    return {name: getattr(state, name) for name in (*slots, *getattr(state, "__dict__", ())) if hasattr(state, name)}


def snapshot(states: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that puts them back as they are now."""
    saved = [(state, _copied(_contents(state))) for state in states]

    def undo() -> None:
        for state, contents in saved:
            contents = _copied(contents)  # it may be needed again before the step ends
            if isinstance(state, dict):
                state.clear()
                state.update(contents)
            elif isinstance(state, list):
                state[:] = contents.values()
            else:
                for name in _contents(state).keys() - contents.keys():
                    delattr(state, name)
                for name, value in contents.items():
                    setattr(state, name, value)

    return undo
