"""A dispatch mode that logs each op for `lineage`. It only reads, and its own failures never reach the program."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND, ENGINE_MODULES
from safeops._backends.torch.tracing import places, readings
from safeops._backends.torch.tracing.profiles import Profile, profile_of
from safeops._causes.nan import births
from safeops._causes.nan.lineage import Lineage, Operation, Place, Reading
from safeops._core.checks.rules import Bound, Rule
from safeops._core.errors import BadValueError
from safeops._core.evidence import console
from safeops._core.evidence.causes import Refusal
from safeops._core.runtime import nesting
from safeops._core.runtime.location import Location
from safeops._core.runtime.state import innermost, state

LINEAGE = Lineage(readings.fetch)
if hasattr(os, "register_at_fork"):  # another thread may have held the lock
    os.register_at_fork(after_in_child=lambda: setattr(LINEAGE, "lock", threading.RLock()))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls = places.ForwardCalls()
        self.is_in_op = False


_thread = _Thread()
_device_types: set[str] = set()  # those that the program has used


def traces_process() -> bool:
    return state.process is not None and state.process.policy.traces


def _cannot_see(what: str) -> None:
    console.notice(("trace", what), f"safeops: SAFEOPS_TRACE=nan does not see {what}.")


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,))]


class _Call:
    """One op, or one item of a `foreach` op. For an op that writes, it is made first, to read what will be lost."""

    def __init__(self, profile: Profile, operands: list[Any], written: list[Any], constants: list[Any]) -> None:
        self.profile, self.operands, self.written, self.constants = profile, operands, written, constants
        self.before: dict[int, Reading] = {}
        for tensor in written:
            if any(tensor is operand for operand in operands) and readings.is_readable(tensor):
                self.before[id(tensor)] = readings.read(tensor)
        self.originals = operands
        if profile.has_domain and self.before:
            self.originals = [each.clone() if id(each) in self.before else each for each in operands]

    def outputs(self, results: list[Any]) -> list[Tensor]:
        """None of them, if the host can see at once that there is nothing to follow."""
        outputs = list(filter(readings.is_readable, {id(each): each for each in (*self.written, *results)}.values()))
        if all(map(readings.is_surely_finite, outputs)):
            stained = (each for each in self.written if readings.is_readable(each) and readings.may_be_stained(each))
            return outputs if any(True for _ in stained) else []
        return outputs

    def inputs(self) -> list[Reading]:
        if self.profile.traits.name == "where" and len(self.operands) == 3 and not self.before:
            mask, chosen, other = self.operands
            choices = [(chosen, (chosen, 0)), (other, (0, other))]
            return [
                readings.read(each, torch.where(mask, *pair)) for each, pair in choices if readings.is_readable(each)
            ]
        return [
            self.before.get(id(each)) or readings.read(each) for each in self.operands if readings.is_readable(each)
        ]

    def numbers(self) -> list[float]:
        return [each for each in (*self.operands, *self.constants) if type(each) in (int, float)]

    def example(self, output: Tensor) -> list[Any] | None:
        if not self.profile.has_domain or not all(map(math.isfinite, self.numbers())):
            return None
        operands = [each for each in (*self.originals, *self.constants) if each is not None]
        if any(
            isinstance(each, Tensor) and (internals.is_lazy_zero(each) or not BACKEND.has_values(each))
            for each in operands
        ):
            return None
        return readings.example(output, operands[::-1] if self.profile.starts_with_constant else operands)


def _calls(profile: Profile, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Call]:
    groups = [
        [args[position] if position < len(args) else kwargs.get(name) for position, name in slots]
        for slots in (profile.reads, profile.writes, profile.constants)
    ]
    if not profile.is_foreach:
        return [_Call(profile, *map(_flat, groups))]

    def item(values: list[Any], index: int) -> list[Any]:
        return _flat([value[index : index + 1] if isinstance(value, (list, tuple)) else value for value in values])

    count = max(len(value) for value in args if isinstance(value, (list, tuple)))
    return [_Call(profile, *(item(values, index) for values in groups)) for index in range(count)]


def _is_capturing(values: Sequence[Any]) -> bool:
    """An op on the host counts too: it could fill the log, which would then be read from the device."""
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu:
            _device_types.add(value.device.type)
        elif isinstance(value, torch.device) and value.type != "cpu":
            _device_types.add(value.type)
    return not all(map(BACKEND.may_sync, list(_device_types)))


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _profile_if_seen(op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile | None:
    if internals.count_dispatch_modes() or _in_worker():  # only a compiler's modes are below ours
        return None
    profile = profile_of(op)
    if torch.is_grad_enabled() or not internals.is_forward_grad_enabled():  # the latter in a custom function
        _thread.calls.note(profile.traits.name)
    if profile.is_silent:
        return None
    if types:
        _cannot_see("inside tensor subclasses, such as DTensor")
    elif _is_capturing(_flat([*args, kwargs.get("device")])):
        _cannot_see("inside a captured graph")
    else:
        return profile
    return None


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    level, nesting.thread.level = nesting.thread.level, nesting.UNGUARDED
    try:
        with internals.no_subclasses():
            return function(*args)
    except Exception as error:
        _cannot_see(f"every op, since reading one failed with {type(error).__name__}")
        return None
    finally:
        nesting.thread.level = level


class NanTracer(internals.dispatch_mode_class()):  # type: ignore[misc]
    """Each thread has its own. Autograd's threads borrow that of the thread that calls `backward`."""

    supports_higher_order_operators = True
    in_scope = False  # its thread is in a scope that asks for it
    is_transparent = True
    """The guards treat its calls as plain ones."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = _thread.calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would import the compiler, and hide from the guards who is calling

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """The compiler asks this of each function that it meets. With False it would compile none."""
        _cannot_see("the ops that torch.compile fuses; TORCH_COMPILE_DISABLE=1 runs them one by one")
        return True

    def is_on(self) -> bool:
        scope = innermost.get()
        return scope.policy.traces if scope is not None else self.in_scope or traces_process()

    @internals.hidden_from_compiler
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, kernel = kwargs or {}, internals.kernel_of(op)
        if kernel is None:
            _cannot_see(f"inside {op.name()}")
            return op(*args, **kwargs)
        profile = _quietly(_profile_if_seen, op, types, args, kwargs) if self.is_on() else None
        calls = _quietly(_calls, profile, args, kwargs) if profile and profile.writes else None
        outer, _thread.is_in_op = _thread.is_in_op, True
        try:
            with internals.as_without_mode(op), internals.no_subclasses():  # those have already seen this call
                result = kernel(*args, **kwargs)
        finally:
            _thread.is_in_op = outer
        if profile and (calls or not profile.writes):
            _quietly(self._log, profile, calls, args, kwargs, result)
        return result

    def _log(self, profile: Profile, calls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        results, where = _flat([result]), None
        if profile.may_be_view and all(readings.is_view_of(each, args[0]) for each in results):
            return
        if calls is None and all(map(readings.is_surely_finite, filter(readings.is_readable, _flat(results)))):
            return
        for index, call in enumerate(calls or _calls(profile, args, kwargs)):
            outputs = call.outputs(results[index : index + 1] if profile.is_foreach else _flat(results))
            if outputs:
                place, gradient_of, backward_at = where = where or self._where()
                made, example = [readings.read(each) for each in outputs], call.example(outputs[0])
                facts = (call.inputs(), made, call.numbers(), example, gradient_of, backward_at)
                LINEAGE.add(Operation(profile.traits, place, *facts))

    def _where(self) -> tuple[Place, str | None, Location | None]:
        place, node = places.here(), internals.autograd_node()
        # A checkpoint runs layers again during the backward pass.
        if node is None or (torch.is_grad_enabled() and BACKEND.backward_origin() is None):
            return place, None, None
        # Nodes are numbered for each thread, and autograd's own thread for a device may begin a pass within a pass.
        op, forward = (_thread.calls if places.is_called_from(ENGINE_MODULES) else self._calls).find(node)
        return forward or place, op, place.location if forward else None


def _is_watched() -> bool:
    """While an op runs, the mode that saw it is off the stack."""
    return any(isinstance(mode, NanTracer) for mode in internals.dispatch_modes()) or _thread.is_in_op


def _is_wanted() -> bool:
    scope = innermost.get()
    return any(each.trace == "nan" for each in state.settings_in_force()) if scope is None else scope.policy.traces


def _note(order: int, rule: Rule, values: Any) -> None:
    if readings.is_readable(values) and not _is_capturing([values]):
        LINEAGE.note_check(order, rule, readings.read(values.detach()))


def note_check(order: int, bound: Bound) -> None:
    with internals.unobserved():
        _quietly(_note, order, bound.rule, bound.values)


def explain(refusal: Refusal) -> None:
    error, values = refusal.error, refusal.values
    assert isinstance(error, BadValueError)
    if values is not None and not _is_wanted():
        return
    if _in_worker():
        _cannot_see("inside DataLoader workers; num_workers=0 loads in the main process")
    elif traces_process() and innermost.get() is None and not _is_watched():
        _cannot_see("threads that began before it did")
    else:
        with internals.unobserved():
            _note(refusal.order, refusal.violation.rule, values)
            taint = LINEAGE.taint_of(refusal.order)
        if taint is not None:
            births.tell(error, refusal.violation.value, taint)
