"""Intercept torch's ops by wrapping the Python functions and methods named after them.

This is for a torch whose dispatcher takes no Python kernels. The wrappers are above autograd, so remedies are
differentiated like any user code. They see only calls that Python makes by name: not `t[i]`, nor the backward
pass, nor TorchScript.
"""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept.legacy import subscripts, wrapper
from safeops._backends.torch.remedies import host
from safeops._core import catalog, containers
from safeops._core.checks.guards import Guard
from safeops._core.runtime import pipeline
from safeops._core.runtime.state import state

# Python calls these, which pass their leading arguments on to the ops that the tables name.
_ENTRIES = {
    "_embedding_bag": "embedding_bag",
    "_ctc_loss": "ctc_loss",
    "nll_loss_forward": "nll_loss",
    "multilabel_margin_loss_forward": "multilabel_margin_loss",
    "grid_sampler_2d": "grid_sampler",
}
_CALLED_BY_USERS = ("_assert_async", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_KEYWORDS = {"self": ("input", "x", "a", "x1"), "dim": ("dim", "axis")}
_WRITTEN = re.compile(r"\(\w+!\)\S* (\w+)")


class Wrappers:
    def __init__(self) -> None:
        self._wrapped: set[str] = set()
        self.out_of_reach: Mapping[str, str] = {
            "index": "t[i] cannot be intercepted without torch's dispatcher",
            "pack_padded_sequence": "it cannot be intercepted without torch's dispatcher",
        }
        if not hasattr(Tensor, "scatter_reduce_"):  # torch 1.11 has another op of this name, with no source tensor
            self.out_of_reach = {**self.out_of_reach, "scatter_reduce": "this torch has no such op"}

    def guard(self, name: str, guard: Guard) -> bool:
        """Whether Python can call the op by name."""
        op = name if "::" in name else f"aten::{_ENTRIES.get(name, name)}"
        if op not in self._wrapped and self._wrap(op, guard):
            self._wrapped.add(op)
        return op in self._wrapped

    def _wrap(self, name: str, guard: Guard) -> bool:
        op, _, form = name.partition(".")
        namespace, _, base = op.partition("::")
        schemas = [schema for schema in internals.schemas(op) if form in ("", schema.overload_name or "default")]
        is_inner = base.startswith("_") and base not in _CALLED_BY_USERS
        # In Python, `out=` is a keyword of the plain form.
        if guard.backward or not schemas or form.endswith("out") or (is_inner and guard.checks is not None):
            return False
        signature = _Signature(schemas, one_form=bool(form))
        writes = base.endswith("_")
        guard = dataclasses.replace(
            guard, kernel=catalog.kernel_name(op), writes=writes, cpu_checks=guard.cpu_checks and not writes
        )
        owners = list(_owners(base)) if namespace == "aten" else [getattr(torch.ops, namespace)]
        for owner in owners:
            wrapper.replace(owner, base, lambda wrapped: _guarded(wrapped, guard, signature), op)
        if base == "index_put_":
            wrapper.replace(Tensor, "__setitem__", lambda wrapped: subscripts.guarded(wrapped.__wrapped__, guard))
        return bool(owners)


def _owners(name: str) -> Iterator[Any]:
    # `torch.nn.functional` looks most of these up at each call, so wrapping them reaches early imports of it too.
    builtins = [getattr(owner, name, None) for owner in (torch, internals.functional_builtins())]
    is_alias = getattr(torch.nn.functional, name, ...) in builtins
    for owner in (torch, Tensor, torch.nn.functional if is_alias else internals.functional_builtins()):
        if callable(getattr(owner, name, None)):
            yield owner


class _Signature:
    """What the tables rely on, and a dispatcher would have done: arguments in order, and tensors where they belong."""

    def __init__(self, schemas: Sequence[Any], one_form: bool) -> None:
        self._one_form = one_form
        self._named = {"out", *(argument.name for schema in schemas for argument in schema.arguments)}
        overloads = [[argument for argument in schema.arguments if not argument.kwarg_only] for schema in schemas]
        self._keywords: list[list[str]] = []
        self._tensors: dict[int, bool] = {}  # by position, whether a list of them
        self.written = [(sys.maxsize, "out")]
        written = {*host.SILENTLY_WRITTEN, *(name for schema in schemas for name in _WRITTEN.findall(str(schema)))}
        for position in range(max(map(len, overloads))):
            arguments = [overload[position] for overload in overloads if position < len(overload)]
            names = {argument.name for argument in arguments}
            self._keywords.append([keyword for name in names for keyword in _KEYWORDS.get(name, (name,))])
            self.written += [(position, name) for name in names & written]
            kinds = {str(argument.type).replace("Optional[Tensor]]", "Tensor]") for argument in arguments}
            if len(arguments) == len(overloads) and kinds in ({"Tensor"}, {"List[Tensor]"}):
                self._tensors[position] = kinds != {"Tensor"}

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = dict(kwargs)
        for keywords in self._keywords[len(args) :]:
            keyword = next((keyword for keyword in keywords if keyword in kwargs), None)
            if keyword is None:
                break
            args = (*args, kwargs.pop(keyword))
        if isinstance(kwargs.get("device"), (str, int)):
            kwargs["device"] = torch.device(kwargs["device"])
        return args, kwargs

    def fits(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        if self._one_form and (len(args) > len(self._keywords) or not self._named.issuperset(kwargs)):
            return False
        for position, is_list in self._tensors.items():
            value = args[position] if position < len(args) else None
            items = value if is_list else (value,)
            if not isinstance(items, (list, tuple)) or not all(isinstance(item, Tensor) for item in items):
                return False
        return True


def _guarded(wrapped: wrapper.Wrapper, guard: Guard, signature: _Signature) -> Callable[..., Any]:
    original = wrapped.__wrapped__
    launch = host.Launcher.of_function(original, signature.written)
    with_out = dataclasses.replace(guard, cpu_checks=False)  # a kernel that fails halfway has written to it

    def call(*args: Any, **kwargs: Any) -> Any:
        if BACKEND.is_tracing():
            return original(*args, **kwargs)
        leaves = [leaf for _, leaf in containers.leaves((*args, *kwargs.values()))]
        if has_torch_function(leaves):  # a subclass calls back with plain tensors, and fx records our name
            return handle_torch_function(wrapped, leaves, *args, **kwargs)
        if state.current() is None:
            return original(*args, **kwargs)
        ordered, rest = signature.in_order(args, kwargs) if kwargs else (args, kwargs)
        devices = host.readable_devices([*leaves, rest.get("device")])
        if not devices or (guard.checks is not None and not signature.fits(ordered, rest)):
            return original(*args, **kwargs)
        return pipeline.run(BACKEND, guard if rest.get("out") is None else with_out, devices, launch, ordered, rest)

    return call
