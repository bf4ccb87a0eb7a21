"""Tie a framework's kernel to an op's description, by saying which of its parameters plays which role.

    bind("gather", "x:source index axis:dim=0")

lists the kernel's leading parameters in order. `x` plays the role `source`, and `axis` plays `dim` and defaults to 0.
A parameter that is named like a role plays it, and any other only holds its place. Errors use the parameter's name.
`x|input` is a parameter that a caller may also pass as `input=`.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from safeops._core import catalog
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, Checks, Signature
from safeops._core.checks.descriptions import RoleCheck
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import Finder
from safeops._core.checks.rules import Bound
from safeops._core.checks.tensors import Tensors
from safeops._core.errors import ConfigError

Arguments = Mapping[str, Any]
"""A call's arguments, by the names of the kernel's parameters."""


class ComputedChecks(Signature):
    """Checks that need Python at each call, so that the native gate cannot apply them by itself."""

    supply: Mapping[str, Any]
    when: Callable[[Arguments], Any] | None
    at_once: bool

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Bound]:
        given = self.arguments(args, kwargs)
        if self.when is not None and not self.when(given):
            return []
        for role, value in self.supply.items():
            given[role] = value(given) if callable(value) else value
        found = []
        for check in self.checks:
            found += check.bounds(tensors, given)
        return rules.at_once(found) if self.at_once else found


class _FunctionCheck(NamedTuple):
    find: Callable[..., list[Bound]]
    argument: str
    parameters: Mapping[str, str]  # by role

    def bounds(self, tensors: Tensors, given: Arguments) -> list[Bound]:
        return self.find(tensors, self.argument, **{role: given[name] for role, name in self.parameters.items()})


def bind(
    op: str,
    parameters: str | Finder | None = None,
    *,
    supply: Mapping[str, Any] | None = None,
    negative: bool | Callable[[Any], bool] | None = None,
    when: Callable[[Arguments], Any] | None = None,
    at_once: bool = False,
    **fields: Any,
) -> Guard:
    """The guard for a kernel of `op`. `fields` are those of `Guard`.

    `supply` gives the roles that no parameter plays, each as a constant or as a function of the `Arguments`.
    `negative` replaces the description's `Check.negative`. A call that `when` turns down is not checked, and with
    `at_once` no mode waits. For a rule that fits no description, `parameters` is a function from the kernel's own
    arguments to their bounds. With none, the kernel is intercepted only for its remedies.
    """
    described = catalog.OPS[op]
    guard = functools.partial(Guard, op, only_in_loss=described.only_in_loss, **fields)
    if not isinstance(parameters, str):
        return guard(checks=parameters)
    supply = dict(supply or {})
    names, defaults, stated = _parsed(parameters)
    stated.update({role: role for role in supply})
    plain = [name.partition("|")[0] for name in names]
    players = {**{name: name for name in plain if name not in stated.values()}, **stated}
    chosen = _chosen(op, described.checks, players, needed=set(stated))
    # A fixed dimension is data, which keeps the checks within the native gate's reach.
    is_data = all(isinstance(check, Check) for check in chosen)
    fixed = {"dim": supply.pop("dim")} if is_data and isinstance(supply.get("dim"), int) else {}
    checks = [_renamed(check, {**players, **fixed}, negative) for check in chosen]
    if is_data and not (supply or when or at_once):
        return guard(checks=Checks(" ".join(names), *checks, **defaults))
    computed = ComputedChecks(" ".join(names), *checks, **defaults)
    computed.supply, computed.when, computed.at_once = supply, when, at_once
    return guard(checks=computed)


def _parsed(parameters: str) -> tuple[list[str], dict[str, Any], dict[str, str]]:
    """The parameters' names, their defaults, and the parameter for each role that is spelled out."""
    names, defaults, stated = [], {}, {}
    for word in parameters.split():
        word, _, default = word.partition("=")
        spellings, _, role = word.partition(":")
        name = spellings.partition("|")[0]
        names.append(spellings)
        if default:
            defaults[name] = ast.literal_eval(default)
        if role:
            stated[role] = name
    return names, defaults, stated


def _roles(check: RoleCheck) -> dict[str, bool]:
    """Each role that a check reads, the checked one first, and whether it is required."""
    if not isinstance(check, Check):
        parameters = list(inspect.signature(check).parameters.values())[2:]
        return {parameter.name: parameter.default is parameter.empty for parameter in parameters}
    required = (check.argument, *((check.size.of, check.size.dim) if check.size else ()))
    optional = filter(None, (check.ignore, check.rows))
    return {**{role: True for role in required if isinstance(role, str)}, **dict.fromkeys(optional, False)}


def _chosen(op: str, checks: tuple[RoleCheck, ...], players: Mapping[str, str], needed: set[str]) -> list[RoleCheck]:
    """The checks whose roles are all played. Each `needed` role must serve one, or a slip would go unnoticed."""
    chosen: dict[object, RoleCheck] = {}
    for check in checks:
        roles = _roles(check)
        if all(role in players for role, is_required in roles.items() if is_required):
            chosen.setdefault(check.argument if isinstance(check, Check) else check, check)
    unused = sorted(needed.difference(*map(_roles, chosen.values())))
    if unused or not chosen:
        options = "; ".join(" ".join(_roles(check)) for check in checks)
        problem = f"no check reads {', '.join(unused)}" if chosen else "no check has all its roles"
        raise ConfigError(f"In this binding of {op}, {problem}. The roles of its checks are: {options}.")
    return list(chosen.values())


def _renamed(check: RoleCheck, players: Mapping[Any, Any], negative: Any) -> Any:
    """The check in the kernel's own names."""
    if not isinstance(check, Check):
        parameters = {role: players[role] for role in _roles(check) if role in players}
        return _FunctionCheck(check, next(iter(parameters.values())), parameters)
    size = check.size
    return check._replace(
        argument=players[check.argument],
        size=size and size._replace(of=players[size.of], dim=players.get(size.dim, size.dim)),
        negative=check.negative if negative is None else negative,
        ignore=players.get(check.ignore),
        rows=players.get(check.rows),
    )
