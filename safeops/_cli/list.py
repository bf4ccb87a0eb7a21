"""`safeops list`: each op and patch as active or skipped, with the reason."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeops import _backends, _nms
from safeops._core import catalog, settings
from safeops._core.catalog import names_of
from safeops._core.errors import ConfigError
from safeops._core.evidence import console
from safeops._core.policy.patches import ChecksPatch, Patch
from safeops._core.policy.policy import Policy
from safeops._core.runtime import scopes
from safeops._core.runtime.state import state
from safeops._core.terminal import inert
from safeops._decorators import libraries
from safeops._doctor import child

_TIME_LIMIT = 300
_PATCH = "patch "  # in front of a name in `_Framework.ops` that is a patch's, and no op's


class _Framework(NamedTuple):
    problem: str | None
    ops: dict[str, str | None] = {}  # noqa: RUF012
    """Why each op's guard is not installed, or None if it is."""


class _Declarations(NamedTuple):
    checks: dict[str, list[Any]]
    """For each name: its checks in words, its other names, and why they are not installed."""
    problems: dict[str, str]
    """For each patch that could not put its checks on, why not."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, to list the checks that it declares; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    policy = Policy(settings.from_environment())
    for doubt in policy.doubts():
        console.say(doubt)
    declared = _declared_by(arguments.modules, policy) if arguments.modules else _Declarations(**declarations([]))
    frameworks = {name: _inspect(name, policy) for name in catalog.FRAMEWORKS}
    devices = ", ".join(sorted(policy.settings.devices)) or "all"
    print(f"mode: {policy.mode.name}\ndevices: {devices}\nhost NMS: {_nms.implementation()}")
    for name, framework in frameworks.items():
        print(f"{name}: {framework.problem or 'guarded'}")
        if catalog.NATIVE in framework.ops:
            reason = framework.ops.pop(catalog.NATIVE)
            print(
                f"{name}'s checks: "
                + (f"portable, because {inert(reason)}" if reason else "native, since they are built")
            )
    found = [op for framework in frameworks.values() for op in framework.ops if not op.startswith(_PATCH)]
    _print_table("OP", [row for op in dict.fromkeys((*catalog.OPS, *found)) for row in _op(op, policy, frameworks)])
    _print_table("DECLARED", [_declared(policy, name, *facts) for name, facts in declared.checks.items()])
    patches = [_patch(patch, policy, frameworks[patch.framework], declared) for patch in policy.patches]
    _print_table("PATCH", patches)
    return 0


def _in_child(code: str, policy: Policy) -> Any:
    variables = {variable: text for variable, text in os.environ.items() if variable.startswith("SAFEOPS_")}
    return child.run_python(code, timeout=_TIME_LIMIT, variables={**variables, "SAFEOPS_MODE": policy.mode.name})


def _declared_by(modules: list[str], policy: Policy) -> _Declarations:
    outcome = _in_child(f"from {__name__} import declarations; report(**declarations({modules!r}))", policy)
    problem = outcome.records[0].get("error") if outcome.records else f"the process {outcome.ending}"
    if problem:
        raise ConfigError(f"--import: {inert(problem)}.")
    return _Declarations(**outcome.records[0])


def declarations(modules: list[str]) -> dict[str, Any]:
    """The fields of `_Declarations`. With modules to import, this is the child's side of `_declared_by`."""
    if modules:
        sys.path.insert(0, os.getcwd())
        scopes.enable({})
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            return {"error": f"{module} cannot be imported ({type(error).__name__}: {error})"}
    checks = {
        name: ["; ".join(map(str, described.checks)), names_of(name), state.status.get(("torch", name))]
        for name, described in catalog.DECLARED.items()
    }
    problems = {patch: f"{path}: {reason}" for (patch, _, path), reason in libraries.outcomes.items() if reason}
    return {"checks": checks, "problems": problems}


def _declared(policy: Policy, name: str, checks: str, names: list[str], problem: str | None) -> tuple[str, str, str]:
    if policy.disables(names):
        problem = "turned off by SAFEOPS_DISABLE" if policy.mode.guards else "SAFEOPS_MODE is off"
    return (name, "skipped", problem) if problem else (name, "active", checks)


def _inspect(name: str, policy: Policy) -> _Framework:
    """Really patch the framework, in a child: two frameworks may not share a process, and one may crash."""
    if not policy.mode.guards:
        return _Framework("SAFEOPS_MODE is off")
    if importlib.util.find_spec(name) is None:
        return _Framework("not installed")
    outcome = _in_child(f"from {__name__} import install; report(ops=install({name!r}))", policy)
    if not outcome.records:
        return _Framework(f"cannot be imported (the process {outcome.ending}); run `safeops doctor`")
    return _Framework(None, outcome.records[0]["ops"])


def install(name: str) -> dict[str, str | None]:
    """The child's side of `_inspect`."""
    scopes.enable({})
    importlib.import_module(name)
    for library, extension in _backends.EXTENSIONS.items():
        if extension.framework == name:
            try:
                importlib.import_module(library)
            except Exception as error:
                problem = "is not installed" if isinstance(error, ModuleNotFoundError) else "cannot be imported"
                state.status.update({(name, op): f"{library} {problem}" for op in extension.ops})
    own = {op: reason for (owner, op), reason in state.status.items() if owner == name and op not in catalog.PATCH_OF}
    return {**own, **{_PATCH + patch: reason for patch, reason in declarations([])["problems"].items()}}


def _op(op: str, policy: Policy, frameworks: dict[str, _Framework]) -> Iterator[tuple[str, str, str]]:
    having = {name: framework.ops[op] for name, framework in frameworks.items() if op in framework.ops}
    if not policy.mode.guards:
        yield op, "skipped", "SAFEOPS_MODE is off"
    elif policy.disables(names_of(op)):
        yield op, "skipped", "turned off by SAFEOPS_DISABLE"
    elif not having:
        usable = [name for name, framework in frameworks.items() if framework.problem is None]
        yield op, "skipped", f"no such op in {', '.join(usable)}" if usable else "no framework is installed"
    else:
        for name, reason in having.items():
            yield (op, "skipped", f"{name}: {reason}") if reason else (op, "active", name + _remedies(op, name, policy))


def _remedies(op: str, framework: str, policy: Policy) -> str:
    if not policy.settings.fallback.isdisjoint(names_of(op)):
        return "; cpu (SAFEOPS_FALLBACK)"
    devices = sorted({device for patch in policy.patches for device in patch.devices})
    remedies = {device: policy.remedy(framework, names_of(op), device) for device in devices}
    return "".join(f"; {remedy.kind} on {device}" for device, remedy in remedies.items() if remedy)


def _patch(patch: Patch, policy: Policy, framework: _Framework, declared: _Declarations) -> tuple[str, str, str]:
    reason = f"{patch.framework}: {framework.problem}" if framework.problem else policy.why_skipped(patch)
    if reason is None and isinstance(patch, ChecksPatch):
        reason = declared.problems.get(patch.name) or framework.ops.get(_PATCH + patch.name)
        # Only the first part of a module's name can be looked up without an import.
        packages = sorted({target.module.partition(".")[0] for target in patch.targets})
        if reason is None and not any(name in sys.modules or importlib.util.find_spec(name) for name in packages):
            reason = f"{packages[0]} is not installed"
        return (patch.name, "skipped", reason) if reason else (patch.name, "active", f"checks {', '.join(patch.ops)}")
    if reason is None and all(framework.ops.get(op, "absent") for op in patch.ops):
        reason = f"none of its ops is guarded in this {patch.framework}"
    if reason:
        return patch.name, "skipped", reason
    detail = f"{patch.remedy} for {', '.join(patch.ops)} on {', '.join(patch.devices)}"
    limits = [*([f"chips {inert(', '.join(patch.chips))}"] if patch.chips else []), *filter(None, [patch.when])]
    return patch.name, "active", f"{detail} ({'; '.join(limits)})" if limits else detail


def _print_table(title: str, rows: Sequence[tuple[str, str, str]]) -> None:
    if rows:
        width = max(len(row[0]) for row in rows)
        print()
        for name, status, detail in [(title, "STATUS", "DETAIL"), *rows]:
            print(inert(f"{name:{width}}  {status:7}  {detail}"))
