"""The `[[declare]]` tables of a patch file, which put checks on a library's functions and ops. They are only data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from safeops._core import catalog
from safeops._core.checks import parameters
from safeops._core.checks.parameters import POSITIONS, Declaration, ParameterCheck
from safeops._core.errors import ConfigError

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_NAME = re.compile(r"[^\W\d][\w.:-]*")
_KEYS = ("name", "module", "function", "op", "parameters", "backward_reads", "writes", "checks")
_ANY_CHECK = {"at_once": bool, "ndim": int, "unless": tuple}
_SIZED = {"into": object, "dim": object, "first_dim": int}
_CHECK_KEYS: dict[str, dict[str, type]] = {
    **{kind: {**_SIZED, "negative": bool, "ignore": object, "lengths": str, **_ANY_CHECK} for kind in POSITIONS},
    "offsets": {**_SIZED, "any_start": bool, **_ANY_CHECK},
    "lengths": {**_SIZED, **_ANY_CHECK},
    "within": {"low": object, "high": object, **_ANY_CHECK},
}
_TYPES = {bool: "true or false", int: "a whole number", str: "a parameter's name"}


class Target(NamedTuple):
    """One function or op that a patch puts checks on."""

    module: str  # the checks go on when this is imported
    path: str  # within the module, or an op's `namespace::name`
    declaration: Declaration


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def read(tables: Any, patch: str, framework: str, source: str) -> tuple[Target, ...]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"{source}: each declaration begins with a line [[declare]], in double brackets.")
    found: list[Target] = []
    for number, table in enumerate(tables, 1):
        with _at(f"{source}, table {number}"):
            found += _targets(table, patch, framework)
    return tuple(found)


def _targets(table: dict[str, Any], patch: str, framework: str) -> list[Target]:
    _refuse_unknown(table, _KEYS)
    modules, functions = _names(table, "module", _DOTTED), _names(table, "function", _DOTTED)
    ops = _names(table, "op", re.compile(r"\w+::\w+(\.\w+)?"))
    if not modules:
        raise ConfigError('module is missing. It names what the program imports, such as "mylib.ops".')
    if not functions and not ops:
        raise ConfigError('it needs a function, such as "lookup", or an op, such as "mylib::lookup".')
    if ops and framework != "torch":
        raise ConfigError(f"op is for torch. For {framework}, name a function.")
    if any(part.startswith("__") and part != "__call__" for path in functions for part in path.split(".")):
        raise ConfigError("function cannot name a special attribute, other than __call__.")
    name = _typed(table, "name", str)
    if name is not None and (not _NAME.fullmatch(name) or name.lower() in (*catalog.OPS, catalog.COMPILED)):
        raise ConfigError(f"name must be one word that no built-in op has, got {name!r}.")
    if not isinstance(table.get("checks"), dict) or not table["checks"]:
        raise ConfigError('checks is missing. Add a line such as checks.ids = { check = "index", into = "table" }.')
    checks = []
    for argument, rules in table["checks"].items():
        with _at(f"checks.{argument}"):
            checks += [_check(rule)._replace(argument=argument) for rule in _listed(rules) or [rules]]
    named = _names(table, "parameters", re.compile(r"[^\W\d]\w*"))
    if len(set(named)) < len(named):
        raise ConfigError("parameters has a name twice.")
    traits = (_typed(table, "backward_reads", bool) is not False, _typed(table, "writes", bool))
    return [
        Target(module, path, Declaration(tuple(checks), name or _name_for(module, path), patch, named, *traits))
        for module in modules
        for path in (*functions, *ops)
    ]


def _name_for(module: str, path: str) -> str:
    return path.partition(".")[0] if "::" in path else f"{module}.{path}"


def _check(rule: Any) -> ParameterCheck:
    if not isinstance(rule, dict) or not isinstance(rule.get("check"), str):
        raise ConfigError(f'expected a table such as {{ check = "index", into = "table" }}, got {rule!r}.')
    kind = catalog.choice(rule["check"], _CHECK_KEYS, "check")
    _refuse_unknown(rule, ("check", *_CHECK_KEYS[kind]))
    given = {key: _typed(rule, key, wanted) for key, wanted in _CHECK_KEYS[kind].items() if key in rule}
    for key in {"within": ("low", "high"), "offsets": ("into",), "lengths": ("into",)}.get(kind, ()):
        if key not in given:
            raise ConfigError(f"{key} is missing.")
    if kind == "within":
        check = parameters.within(given.pop("low"), given.pop("high"))
    elif kind in ("offsets", "lengths"):
        check = parameters.offsets(given.pop("into"), given.pop("dim", 0))
        check = check._replace(kind=kind) if kind == "lengths" else check
    else:
        into = given.pop("into", None)
        if into is None and given.get("negative"):
            raise ConfigError("negative needs into, to count back from.")
        rest = {key: given.pop(key) for key in ("dim", "negative", "ignore") if key in given}
        check = parameters.index(1 if into is None else into, **rest)._replace(kind=kind, into=into)
    return check._replace(**given)


def _refuse_unknown(table: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
    for key in table:
        if key not in allowed:
            near = catalog.suggestion(key.lower(), allowed)
            raise ConfigError(f"unknown key {key!r}.{near} Allowed: {', '.join(allowed)}.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(table: Mapping[str, Any], key: str, pattern: re.Pattern[str]) -> tuple[str, ...]:
    """One name, or a list of them."""
    names = _listed(table.get(key, []))
    for name in names:
        if not isinstance(name, str) or not pattern.fullmatch(name.strip()):
            raise ConfigError(f"{key} must be a name or a list of names, got {name!r}.")
    return tuple(name.strip() for name in names)


def _typed(table: Mapping[str, Any], key: str, wanted: type) -> Any:
    value = table.get(key)
    if wanted is tuple:
        return _names(table, key, _DOTTED)
    is_huge = wanted is int and type(value) is int and not 0 <= value < 64
    if value is not None and wanted is not object and (type(value) is not wanted or is_huge):
        raise ConfigError(f"{key} must be {'text' if key == 'name' else _TYPES[wanted]}, got {value!r}.")
    return value
