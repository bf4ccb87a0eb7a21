"""`guard` and `safe_loss` on a function that other compiled code calls, where no Python runs."""

from __future__ import annotations

import inspect
import types
from typing import Any

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, cannot, device_types
from safeops._backends.mindspore.intercept import compiler, graph_checks, sources
from safeops._core.checks.guards import Launch
from safeops._core.checks.messages import Layer
from safeops._core.runtime import decoration
from safeops._core.runtime.loss import LossSpec

_Parameter = inspect.Parameter
_STARS: dict[Any, str] = {_Parameter.VAR_POSITIONAL: "*", _Parameter.VAR_KEYWORD: "**"}
_OURS = "_safeops_"  # begins each name in a twin that is not the user's


def _read(graph: compiler.Graph, function: Any) -> Launch | None:
    found = decoration.find(function)
    if found is None or compiler.is_root(function):
        return None
    while found.loss is None:
        if found.policy().mode.guards:
            what = f"{function.__qualname__} is called from compiled code, so the ops in it are not checked"
            cannot("guard", what, "safe_loss does work there.")
        found = decoration.find(found.function)
        if found is None:
            return None
    policy, spec = found.policy(), found.loss
    if not policy.mode.guards or not policy.guards_device(*device_types()):
        return None
    if internals.caches_graphs():  # a process that loaded these checks would not know to read and clear them
        return None
    owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None
    layer = Layer(None, type(owner).__name__) if BACKEND.named_layers(owner) is not None else None
    graph_checks.losses.append(graph_checks.Loss(function.__qualname__, layer, policy, spec.ignored({})))
    graph.has_loss = True
    graph.after[__name__] = graph_checks.raise_recorded
    # `super()` compiles only in a bound method.
    binds = type(function) is types.MethodType
    return _twin(
        types.MethodType(found.function, owner) if binds else found.function,
        spec,
        len(graph_checks.losses) - 1,
        name=function.__name__ if function.__name__.isidentifier() else "loss",
        binds=binds,
        is_method=owner is not None,
    )


def _twin(function: Launch, spec: LossSpec, number: int, *, name: str, binds: bool, is_method: bool) -> Launch:
    """`function` between its checks. A fault zeroes every argument, so no kernel sees it, and stops the gradient."""
    row, real = graph_checks.record()
    values: dict[str, Any] = {**graph_checks.STEPS, "row": row, "real": real, "function": function}
    parameters = list(spec.signature.parameters.values())
    own = parameters[binds:]
    defaults = {f"default_{p.name}": p.default for p in parameters if p.default is not p.empty}
    values.update(defaults)

    def step(what: str, *arguments: object) -> str:
        return f"{_OURS}{what}({', '.join(map(str, arguments))})"

    def check(what: str, detail: object, label: str, expression: str) -> str:
        return step(what, f"{_OURS}row", f"{_OURS}real", number, detail, repr(label), expression)

    def evaluated(key: str, callback: Any) -> str:
        values[key] = sources.parseable(callback)
        return step(key, *_callback_arguments(spec, callback))

    body = [f"{_OURS}unused = {_OURS}{key}" for key in defaults]  # only a name that the body uses is in the closure
    body += [check("check_values", False, p.name, p.name) for p in own]
    if spec.labels is not None:
        classes = spec.num_classes
        count = evaluated("classes", classes) if callable(classes) else int(classes) if classes else '"any"'
        if callable(spec.labels):
            body.append(check("check_labels", count, "labels", evaluated("labels", spec.labels)))
        else:
            named = spec.labels in spec.signature.parameters
            expression = spec.labels if named else f"{parameters[-1].name}[{spec.labels!r}]"
            body.append(check("check_labels", count, spec.labels, expression))
    passed = [_passed(p, step("zeroed_if_bad", f"{_OURS}row", p.name)) for p in own]
    body += [
        f"{_OURS}result = {step('function', *passed)}",
        f"{_OURS}gated = {step('detached_if_bad', f'{_OURS}row', f'{_OURS}result')}",
        check("check_values", True, "result", f"{_OURS}result"),
        f"return {_OURS}gated",
    ]
    header = _header(parameters)
    closure = {_OURS + key: value for key, value in values.items()}
    return sources.define(name, f"self, {header}" if is_method and not binds else header, body, closure)


def _header(parameters: list[inspect.Parameter]) -> str:
    """The parameter list, without annotations and with each default as a name."""
    words, starred = [], False
    for parameter in parameters:
        if parameter.kind is _Parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        starred = parameter.kind >= _Parameter.VAR_POSITIONAL
        default = "" if parameter.default is parameter.empty else f"={_OURS}default_{parameter.name}"
        words.append(f"{_STARS.get(parameter.kind, '')}{parameter.name}{default}")
    return ", ".join(words)


def _passed(parameter: inspect.Parameter, expression: str) -> str:
    keyword = f"{parameter.name}=" if parameter.kind is _Parameter.KEYWORD_ONLY else ""
    return f"{_STARS.get(parameter.kind, keyword)}{expression}"


def _callback_arguments(spec: LossSpec, callback: Any) -> list[str]:
    """The core's choice of arguments for a callback, made on their names instead of their values."""
    wanted = inspect.signature(callback).parameters.values()
    spreads = any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in wanted)
    args, kwargs = [], {}
    for name, parameter in spec.signature.parameters.items():
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            args += (
                [f"*{name}"]
                if spreads or name in inspect.signature(callback).parameters
                else [f"{name}[{position}]" for position in range(len(wanted))]
            )
        elif parameter.kind is _Parameter.KEYWORD_ONLY:
            kwargs[name] = name
        elif parameter.kind is not _Parameter.VAR_KEYWORD:
            args.append(name)
    chosen, named = spec.arguments_for(callback, tuple(args), kwargs)
    # In order where possible: MindSpore 2.0 cannot pass `self` by keyword.
    call = inspect.signature(callback).bind(*chosen, **named)
    packed = [value[0].lstrip("*") if isinstance(value, tuple) else value for value in call.args]  # `*args` by name
    return [*packed, *(f"{name}={value}" for name, value in call.kwargs.items())]


def install() -> None:
    compiler.readers.append(_read)
