"""Wrap the functions through which Paddle's eager mode launches its kernels.

Every public function, method and layer looks its kernel up in `paddle._C_ops` or `paddle._legacy_C_ops` at each
call, so wrapping it there also reaches names that were imported earlier.
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Callable

import paddle
import wrapt

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.intercept import kernels
from safeops._backends.paddle.static import notes
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import DeviceRange, Finder, Rules
from safeops._core.checks.rules import Bound
from safeops._core.runtime import pipeline
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


class _Wrapper(wrapt.FunctionWrapper):
    """Copied and pickled by name, as the function that it replaces was."""

    _self_home: tuple[ModuleType, str]

    def __reduce_ex__(self, protocol: Any) -> Any:
        home, name = self._self_home
        # The kernel modules overwrite their own `__name__`.
        path = next(path for path, module in list(sys.modules.items()) if module is home)
        return pkgutil.resolve_name, (f"{path}:{name}",)

    def __copy__(self) -> _Wrapper:
        return self

    def __deepcopy__(self, memo: Any) -> _Wrapper:
        return self


def install(table: Mapping[str, Guard], *, legacy: bool = True) -> None:
    """Each key lists an op's kernels, under the names of any release. One that this release lacks is passed over.

    With `legacy=False`, a legacy kernel of the same name is left alone, because its parameters differ.
    """
    for op in dict.fromkeys(guard.op for guard in table.values()):
        rows = [(name, guard) for names, guard in table.items() if guard.op == op for name in names.split()]
        with attempt("paddle", [op]):
            found = [
                (module, name, _with_attribute_pairs(guard) if is_legacy else guard)
                for module, is_legacy in kernels.modules()
                for name, guard in rows
                if hasattr(module, name) and (legacy or not is_legacy)
            ]
            if not found and legacy:
                raise LookupError(f"paddle._C_ops has no {' or '.join(name for name, _ in rows)}")
            if not found:
                state.status["paddle", op] = "this Paddle has only a legacy kernel for it, or none"
            for module, name, guard in found:
                wrap(module, name, guard)


def wrap(
    module: ModuleType, name: str, guard: Guard, without_tensors: pipeline.Devices = (), is_kernel: bool = True
) -> None:
    """`without_tensors` are the devices of a call that is given only lists or arrays."""
    in_dynamic_mode, current = paddle.in_dynamic_mode, state.current

    def guarded(kernel: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current() is not None and in_dynamic_mode():
            devices = tensors.device_types((*args, *kwargs.values()) if kwargs else args) or without_tensors
            if devices:
                return pipeline.run(BACKEND, guard, devices, kernel, args, kwargs)
        elif not is_kernel and not in_dynamic_mode():  # a program shows its kernels, but not the functions above them
            return notes.call(guard, kernel, args, kwargs)
        return kernel(*args, **kwargs)

    original = getattr(module, name)
    wrapper = _Wrapper(original, guarded)
    wrapper._self_home = (module, name)
    # Since 3.2 a few kernels are also exported as they are.
    for owner in (module, paddle, paddle.tensor, paddle.tensor.manipulation):
        if vars(owner).get(name) is original:
            setattr(owner, name, wrapper)


def install_functions(table: Mapping[str, Guard]) -> None:
    """For ops that Paddle builds in Python. Each key lists public functions, by their path under `paddle`.

    A name that was imported earlier is still covered, by the guards of the kernels beneath.
    """
    for paths, guard in table.items():
        for parent, _, name in (f"paddle.{path}".rpartition(".") for path in paths.split()):
            module = sys.modules.get(parent)
            if module is not None and hasattr(module, name):
                with attempt("paddle", [guard.op]):
                    is_method = vars(paddle.Tensor).get(name) is getattr(module, name)
                    wrap(module, name, dataclasses.replace(guard, writes=name.endswith("_")), ("cpu",), is_kernel=False)
                    if is_method:
                        setattr(paddle.Tensor, name, _as_method(getattr(module, name)))


def _as_method(wrapper: Any) -> Callable[..., Any]:
    """Bound as it is, the wrapper would not be given the tensor."""
    return functools.wraps(wrapper.__wrapped__)(lambda *args, **kwargs: wrapper(*args, **kwargs))


def _with_attribute_pairs(guard: Guard) -> Guard:
    """The guard for a legacy kernel, which is called as `gather(x, index, None, "axis", 1)`."""
    if guard.checks is None:
        return guard

    def paired(checks: Rules | None) -> Finder:
        plain = dataclasses.replace(guard, checks=checks)

        def bounds(*args: Any) -> Sequence[Bound]:
            inputs, attributes = kernels.split_legacy(args)
            return plain.bounds(BACKEND, tuple(inputs), attributes)

        return bounds

    def on_device(exception: DeviceRange) -> DeviceRange:
        return exception._replace(change=lambda _: paired(exception.change(guard.checks)))

    return dataclasses.replace(guard, checks=paired(guard.checks), ranges=tuple(map(on_device, guard.ranges)))
