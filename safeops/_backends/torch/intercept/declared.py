"""Guard the torch ops that users declare checks on, and screen the calls of their functions and Triton kernels.

A declared op gets a kernel above autograd, so that its backward pass is given the same replacement as its forward
pass. That kernel takes `BackendSelect` out of the call's keys. A second kernel there sees the calls that went past the
first: those in inference mode, and those whose arguments autograd may have saved already.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.bindings import vision
from safeops._backends.torch.intercept import dispatcher, mechanism
from safeops._backends.torch.internals import Key, KeySet, has_kernel, schema_of
from safeops._backends.torch.remedies.host import Launcher, device_types
from safeops._core import catalog
from safeops._core.checks.guards import Guard
from safeops._core.checks.parameters import POSITIONS, Declaration, ParameterCheck
from safeops._core.errors import ConfigError
from safeops._core.runtime import declared as core
from safeops._core.runtime import location, pipeline
from safeops._core.runtime.declared import Arguments, Declared
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_PLAIN = (Tensor, torch.nn.Parameter)
_REPLACEABLE = frozenset(
    {torch.int64, torch.int32, torch.uint8, torch.float64, torch.float32, torch.float16, torch.bfloat16}
)


@dataclasses.dataclass(frozen=True)
class DeclaredOp:
    op: Any
    declared: Declared
    usual: Guard
    if_saved: Guard
    """For a call whose original arguments a backward pass may use."""


OPS: dict[str, DeclaredOp] = {}
"""By the name of each overload."""
ungated: list[tuple[DeclaredOp, str]] = []
"""Each op and key with a Python kernel, until the native gate is put in front of it."""
on_new_kernels: list[Callable[[], None]] = []
native_screen: Callable[[Guard, Sequence[Any]], Sequence[Any]] | None = None
"""Set once the native checks are loaded. From `Declared.used` values to their replacements, or to an empty list."""
_uninstalled: list[DeclaredOp] = []
_libraries: list[Any] = []  # a library's kernels last only as long as it does
_ours: set[tuple[str, str]] = set()  # the overloads and keys with a kernel of ours, which a later declaration replaces


def declare(declaration: Declaration, target: Any, install: bool) -> bool:
    """False if `target` is no op, nor the name of one."""
    ops = _named(target) if isinstance(target, str) else internals.overloads_of(target)
    found, mistakes = [], []
    for op in ops:
        try:
            found.append(_bound(declaration, op))
        except ConfigError as error:  # another overload may have these parameters
            mistakes.append(error)
    if mistakes and not found:
        raise mistakes[0]
    for each in found if install else ():
        each.declared.describe()
        OPS[_name(each.op)] = each
        _uninstalled.append(each)
    if BACKEND in state.backends:
        _install_ops()
    return bool(ops)


def _name(op: Any) -> str:
    schema = schema_of(op)
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def _named(name: str) -> list[Any]:
    base, _, form = name.partition(".")
    if not (catalog.kernel_name(name) and internals.schemas(base)):
        raise ConfigError(f"torch has no op {name!r}.{catalog.suggestion(name, internals.op_names())}")
    namespace, _, base = base.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base)
    ops = [op for op in internals.overloads_of(packet) if form in ("", schema_of(op).overload_name or "default")]
    if not ops:
        raise ConfigError(f"torch {torch.__version__} has no {name!r} that safeops can guard.")
    return ops


def _bound(declaration: Declaration, op: Any) -> DeclaredOp:
    schema, earlier = schema_of(op), OPS.get(_name(op))
    if schema.name.startswith("aten::") or schema.name in vision.GUARDS:
        raise ConfigError(f"{schema.name} is a built-in op. Declare the checks on a function that calls it.")
    if earlier is not None and earlier.op is op and earlier.declared.declaration.patch == declaration.patch is None:
        again = {check.argument for check in declaration.checks}  # a second decorator adds to the first
        kept = [check for check in earlier.declared.declaration.checks if check.argument not in again]
        declaration = declaration._replace(checks=(*kept, *declaration.checks))
    names = [*declaration.parameters, *(each.name for each in schema.arguments[len(declaration.parameters) :])]
    arguments = dict(zip(names, schema.arguments))
    declared = Declared(
        declaration,
        schema.name,
        [name for name, each in arguments.items() if not getattr(each, "kwarg_only", False)],
        keywords=[name for name, each in arguments.items() if getattr(each, "kwarg_only", False)],
        defaults={name: each.default_value for name, each in arguments.items() if each.has_default_value()},
        is_op=True,
        finds_writes=functools.partial(_writes, arguments),
    )
    for name in declared.checked:
        if str(arguments[name].type) not in ("Tensor", "Optional[Tensor]"):
            raise ConfigError(
                f"{name!r} of {schema.name} has the type {arguments[name].type}. Only a tensor is checked."
            )
    usual = declared.at_once if declared.writes() else declared.guard
    return DeclaredOp(op, declared, usual, declared.at_once if declaration.backward_reads else usual)


def _writes(arguments: dict[str, Any], checks: Sequence[ParameterCheck]) -> bool:
    """A schema says what is written, but not where. So an index steers the write, unless it picks from an input."""
    aliased = {name: getattr(each, "alias_info", None) for name, each in arguments.items()}
    written = {name for name, alias in aliased.items() if alias is not None and alias.is_write}
    for check in checks:
        picks_from_input = isinstance(check.into, str) and "Tensor" in str(arguments[check.into].type)
        steers = written and check.kind in POSITIONS and not picks_from_input
        if aliased[check.argument] is not None or check.into in written or steers:
            return True
    return False


def install() -> None:
    core.eager_screens["torch"] = internals.hidden_from_compiler(_screen_call)
    _install_ops()


def _install_ops() -> None:
    while _uninstalled:
        each = _uninstalled.pop(0)
        with attempt("torch", [each.declared.name]):
            if type(mechanism.chosen()) is dispatcher.Kernels:
                _add_kernels(each)
            elif not mechanism.chosen().guard(schema_of(each.op).name, each.declared.at_once):
                raise LookupError(f"it is out of reach in torch {torch.__version__}")
    for listener in on_new_kernels:
        with attempt("torch", [catalog.NATIVE]):
            listener()


def _add_kernels(each: DeclaredOp) -> None:
    op, kernels = each.op, mechanism.chosen()
    assert isinstance(kernels, dispatcher.Kernels)
    if (
        has_kernel(op, "BackendSelect")
        and (op.name(), "BackendSelect") not in _ours
        and op.name() not in kernels.guards
    ):
        raise LookupError("it has a BackendSelect kernel of its own")
    kernels.guards.setdefault(op.name(), Guard(each.declared.name))  # so that a remedy adds no second kernel
    library = torch.library.Library(op.namespace, "IMPL")
    _libraries.append(library)
    upper = [f"Autograd{device}" for device in dispatcher.AUTOGRAD_DEVICES if hasattr(Key, f"Autograd{device}")]
    for key in ("BackendSelect", *(key for key in upper if (op.name(), key) in _ours or not has_kernel(op, key))):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any replaced kernel
            internals.add_kernel(library, op, _kernel(each, kernels, key != "BackendSelect"), key, with_keyset=True)
        _ours.add((op.name(), key))
        ungated.append((each, key))


def _kernel(each: DeclaredOp, kernels: dispatcher.Kernels, above_autograd: bool) -> Callable[..., Any]:
    op, declared, redispatch = each.op, each.declared, internals.redispatcher(each.op)
    routes: dict[int, tuple[pipeline.Devices, Any, Any]] = {}
    is_composite = above_autograd and has_kernel(op, "CompositeImplicitAutograd")

    def route(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[pipeline.Devices, Any, Any]:
        """The call's devices, and the keys to go on with if it has not been checked, and if it has."""
        if above_autograd:  # the entry for this key holds the op's own autograd kernel, whenever that is registered
            onward = (keys & internals.keys_after(Key.AutogradOther)) | KeySet(Key.AutogradOther)
        else:
            onward = keys & internals.keys_after(Key.BackendSelect)
        return dispatcher.readable_devices(keys, args, kwargs), onward, onward - KeySet(Key.BackendSelect)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = routes.get(keys.raw_repr()) or routes.setdefault(keys.raw_repr(), route(keys, args, kwargs))
        (devices, onward, past_ours), scope = known, state.current()
        if scope is not None and devices:
            guard = each.usual
            if scope.policy.mode.waits or state.late or devices[0] != "cpu":
                is_saved = in_custom_forward() if above_autograd else not torch.is_inference_mode_enabled()
                guard = each.if_saved if is_saved and not location.in_compiled_code() else guard
            plan = pipeline.plan_for(scope.policy, BACKEND, guard, devices)
            if is_composite or not (plan.remedy or plan.debugged):
                (args, kwargs), onward = _screened(declared, guard, devices, args, kwargs), past_ours
            elif not above_autograd:
                return pipeline.run(BACKEND, guard, devices, Launcher.of(op, redispatch, onward), args, kwargs)
        if is_composite:
            return kernels.below_autograd(op, keys)(*args, **kwargs)
        return redispatch(onward, *args, **kwargs)

    return kernel


def _screened(
    declared: Declared, guard: Guard, devices: pipeline.Devices, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    found = declared.replacements(BACKEND, guard, devices, args, kwargs)
    if not found:
        return args, kwargs
    given = declared.arguments(args, kwargs)
    return declared.put({name: with_gradient(given[name], new) for name, new in found.items()}, args, kwargs)


def with_gradient(source: Tensor, replacement: Tensor) -> Tensor:
    """Each valid value keeps its gradient. Through a `clamp`, one at the very end of the range would lose it."""
    return torch.where(replacement == source, source, replacement.detach()) if source.requires_grad else replacement


def in_custom_forward() -> bool:
    """Whether an `autograd.Function` is running its forward, the one place where both kinds of gradient are off."""
    return not (torch.is_grad_enabled() or internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def is_replaceable(tensor: Tensor) -> bool:
    """A copy with no gaps has other strides than the ones that a kernel may have been told."""
    return tensor.dtype in _REPLACEABLE and tensor.is_contiguous()


def _screen_call(declared: Declared, given: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """For a function or a Triton kernel."""
    at_once = declared.writes() or (declared.is_saved_behind and in_custom_forward())
    tensors = [value for name in declared.checked if isinstance(value := given.get(name), Tensor)]
    for tensor in tensors:
        if not BACKEND.has_values(tensor):
            is_dry_run = (tensor.is_meta or internals.count_dispatch_modes()) and not internals.is_compiling()
            if not is_dry_run:
                declared.say_unchecked(f"the values of a {type(tensor).__name__} cannot be read here")
            return args, kwargs
        at_once = at_once or not is_replaceable(tensor)
    guard, values = declared.at_once if at_once else declared.guard, [given.get(name) for name in declared.used]
    if native_screen is not None and not internals.count_dispatch_modes():
        is_plain = all(value is None or type(value) is int or type(value) in _PLAIN for value in values)
        if is_plain and (found := native_screen(guard, values)):
            return declared.put({name: new for name, new in zip(declared.used, found) if new is not None}, args, kwargs)
    return _screened(declared, guard, device_types(values), args, kwargs)
