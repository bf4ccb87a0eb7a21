"""`guard` and `safe_loss` on a function that other compiled code calls, where no Python runs."""

from __future__ import annotations

import inspect
import types
from typing import Any

from safeops._backends.mindspore.adapter import device_types
from safeops._backends.mindspore.graphs import asking, building, losses
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.intercept import compiler, sources
from safeops._core import catalog
from safeops._core.checks.guards import Launch
from safeops._core.runtime import decoration
from safeops._core.runtime.loss import LossSpec

_Parameter = inspect.Parameter
_STARS: dict[Any, str] = {_Parameter.VAR_POSITIONAL: "*", _Parameter.VAR_KEYWORD: "**"}
_OURS = "_safeops_"  # begins each name in a twin that is not the user's


def _read(graph: compiler.Graph, function: Any) -> Launch | None:
    build, found = building.current, decoration.find(function)
    if build is None or found is None or compiler.is_root(function):
        return None
    context = build.context(function)
    while True:
        policy = build.variables.copy().run(found.policy)
        context.policy = None if policy.disables([catalog.COMPILED]) else policy
        build.decorators_policy = build.decorators_policy or context.policy
        if found.loss is not None:
            break
        if (found := decoration.find(found.function)) is None:
            return None
    spec, context.in_loss = found.loss, True
    if context.policy is None or not policy.guards_device(*device_types()):
        return None
    owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None
    check = asking.register(losses.LossCheck(Caller(context, None), spec.ignored({})))
    # `super()` compiles only in a bound method.
    binds = type(function) is types.MethodType
    inner = types.MethodType(found.function, owner) if binds else found.function
    build.note_call(Caller(context, None), inner)
    return _twin(
        inner,
        spec,
        check,
        name=function.__name__ if function.__name__.isidentifier() else "loss",
        binds=binds,
        is_method=owner is not None,
    )


def _twin(function: Launch, spec: LossSpec, number: int, *, name: str, binds: bool, is_method: bool) -> Launch:
    """`function` between its checks. `number` is that of their `LossCheck`."""
    values: dict[str, Any] = {"checked": losses.checked, "function": function}
    parameters = list(spec.signature.parameters.values())
    own = parameters[binds:]
    defaults = {f"default_{p.name}": p.default for p in parameters if p.default is not p.empty}
    values.update(defaults)

    def step(what: str, *arguments: object) -> str:
        return f"{_OURS}{what}({', '.join(map(str, arguments))})"

    def check(role: str, label: str, expression: str, classes: object = None) -> str:
        return step("checked", number, repr(role), classes, repr(label), expression)

    def evaluated(key: str, callback: Any) -> str:
        values[key] = sources.parseable(callback)
        return step(key, *_callback_arguments(spec, callback))

    body = [f"{_OURS}unused = {_OURS}{key}" for key in defaults]  # only a name that the body uses is in the closure
    # Each result is used, where it can be: a statement that turns out to check nothing makes 2.10 warn.
    body += [f"{p.name} = {check('input', p.name, p.name)}" for p in own]
    if spec.labels is not None:
        classes = spec.num_classes
        count = evaluated("classes", classes) if callable(classes) else int(classes) if classes else None
        if callable(spec.labels):
            body.append(check("labels", "labels", evaluated("labels", spec.labels), count))
        elif spec.labels in spec.signature.parameters:
            body.append(f"{spec.labels} = {check('labels', spec.labels, spec.labels, count)}")
        else:
            body.append(check("labels", spec.labels, f"{parameters[-1].name}[{spec.labels!r}]", count))
    body.append(f"return {check('result', 'result', step('function', *map(_passed, own)))}")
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


def _passed(parameter: inspect.Parameter) -> str:
    keyword = f"{parameter.name}=" if parameter.kind is _Parameter.KEYWORD_ONLY else ""
    return f"{_STARS.get(parameter.kind, keyword)}{parameter.name}"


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
