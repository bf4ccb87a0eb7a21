"""Code with declared checks, and how a call of it is screened."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Callable

from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._core.checks import parameters
from safeops._core.checks.descriptions import Description, Results
from safeops._core.checks.guards import Guard
from safeops._core.checks.parameters import Declaration, ParameterCheck, ParameterChecks
from safeops._core.evidence import console
from safeops._core.runtime import location, pipeline
from safeops._core.runtime.state import state

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_numbers = itertools.count()
BY_NUMBER: weakref.WeakValueDictionary[int, Declared] = weakref.WeakValueDictionary()
"""For a compiler, which can carry a number where it cannot carry an object."""
ON_KERNEL = "_safeops_declarations"
"""The attribute of a `triton.jit` kernel that lists its `Declared`s, for a compiler that launches it by itself."""


class Declared:
    """A declaration, tied to the parameters of one function, kernel or op."""

    function: Callable[..., Any]  # undecorated; an op has none

    def __init__(
        self,
        declaration: Declaration,
        name: str,
        positional: Sequence[str],
        *,
        keywords: Sequence[str] = (),
        defaults: Mapping[str, Any] | None = None,
        aliases: Iterable[str] = (),
        is_op: bool = False,
        finds_writes: Callable[[Sequence[ParameterCheck]], bool],
    ) -> None:
        """`finds_writes` says whether the code writes to a checked argument, or at the places that one picks."""
        parameters.verify(declaration.checks, [*positional, *keywords], name)
        self.declaration, self.name = declaration, declaration.name or name
        self._positional, self._defaults, self._finds_writes = tuple(positional), defaults or {}, finds_writes
        self._aliases = () if declaration.name else tuple(aliases)
        self.used = tuple(dict.fromkeys(name for check in declaration.checks for name in check.parameters()))
        self.checked = tuple(dict.fromkeys(check.argument for check in declaration.checks))
        self._stacked = (*positional, *keywords) if is_op else self.used
        self._kernel = catalog.kernel_name(name) if is_op else None
        self.guard = self._guard(declaration.checks)
        self.at_once = self._guard(tuple(check._replace(at_once=True) for check in declaration.checks))
        """For a call whose arguments cannot be replaced."""
        self.is_forward = not is_op and self._positional[:1] == ("ctx",)
        """It is the forward half of a custom gradient, and so saves the arguments that it is handed."""
        self.is_saved_behind = declaration.backward_reads and not self.is_forward
        """Whether a custom gradient around it may keep the original arguments."""
        self._writes = declaration.writes
        self._take_number()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """cloudpickle sends a script's functions whole, to a process that has not heard of them."""
        vars(self).update(attributes)
        self._take_number()
        self.describe()

    def _take_number(self) -> None:
        self.number = next(_numbers)
        BY_NUMBER[self.number] = self

    def _guard(self, checks: tuple[ParameterCheck, ...]) -> Guard:
        defaults = {name: value for name, value in self._defaults.items() if name in self.used}
        signature = ParameterChecks(" ".join(self._positional), *checks, **defaults)
        signature.stacked = self._stacked
        return Guard(self.name, signature, kernel=self._kernel)

    def describe(self) -> None:
        """Give it its name in errors, settings and `safeops list`."""
        aliases = tuple(dict.fromkeys(name.lower() for name in (self.name, *self._aliases)))
        checks: Any = self.declaration.checks
        catalog.declare(Description(self.name, checks, results=Results.OPEN, aliases=aliases), self.declaration.patch)
        state.drop_plans()

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self._positional, args)), **kwargs}

    def writes(self) -> bool:
        """Asked at the first call, when the functions that it calls are defined too."""
        if self._writes is None:
            self._writes = self._finds_writes(self.declaration.checks)
        return self._writes

    def put(self, replaced: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The call with other values for these parameters. Every other argument stays the same object."""
        for name, value in replaced.items():
            if name in self._positional[: len(args)]:
                position = self._positional.index(name)
                args = (*args[:position], value, *args[position + 1 :])
            else:
                kwargs = {**kwargs, name: value}
        return args, kwargs

    def replacements(
        self, backend: Backend, guard: Guard, devices: pipeline.Devices, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Check a call, as the mode asks. Returns what to `put` in the place of its arguments."""
        new_args, new_kwargs, failure = pipeline.screen(backend, guard, devices, args, kwargs)
        if failure is not None:
            self.say_unchecked(f"its declaration does not fit the call ({failure})")
        if new_args is args and new_kwargs is kwargs:
            return {}
        old, new = self.arguments(args, kwargs), self.arguments(new_args, new_kwargs)
        changed = [name for name in self.checked if backend.is_tensor(new.get(name)) and new[name] is not old[name]]
        return {name: new[name] for name in changed}

    def say_unchecked(self, reason: str) -> None:
        scope = state.current()
        if scope is not None and scope.checks and not scope.policy.disables(self.guard.names):
            console.notice(
                ("declared", self.name, reason),
                f"safeops: {self.name} ran unchecked at {location.locate().user}, because {reason}.",
            )


def in_custom_forward() -> bool:
    """Whether the caller is inside the forward half of a Paddle `PyLayer`, or of a MindSpore cell with a `bprop`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name, first = frame.f_code.co_name, frame.f_code.co_varnames[:1]
        if name == "forward" and first == ("ctx",):
            return True
        if name == "construct" and first == ("self",) and hasattr(type(frame.f_locals.get("self")), "bprop"):
            return True
        frame = frame.f_back
    return False


eager_screens: dict[str, Callable[[Declared, dict[str, Any], tuple[Any, ...], dict[str, Any]], Arguments]] = {}
"""By framework: its own way to screen a call, given the arguments by name too."""
traced_screens: dict[str, Callable[[Declared, tuple[Any, ...], dict[str, Any]], Arguments | None]] = {}
"""By framework: the same while its compiler runs, which may trace this too. None if the call is real after all."""
