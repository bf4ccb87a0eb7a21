"""Refer to a program's objects without hashing them, comparing them or keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class ByIdentity(MutableMapping[Key, Value]):
    """Like `weakref.WeakKeyDictionary`, but it never calls a key's `__hash__` or `__eq__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def __setitem__(self, key: Key, value: Value) -> None:
        address, forget = id(key), self._entries.pop
        self._entries[address] = (weakref.ref(key, lambda _: forget(address, None)), value)

    def __getitem__(self, key: Key) -> Value:
        return self._entries[id(key)][1]

    def __delitem__(self, key: Key) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def get(self, key: Key, default: Any = None) -> Any:
        entry = self._entries.get(id(key))
        return default if entry is None else entry[1]

    def clear(self) -> None:
        self._entries.clear()

    def __iter__(self) -> Iterator[Key]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)
