"""`paddle.inference` loads its model in C++. So it is given a guarded copy of the file, with outputs that we hide."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.static import ir, records, rewriting
from safeops._backends.paddle.static.rewriting import ProgramVariant, Rewriter
from safeops._core import patching
from safeops._core.identity import ByIdentity
from safeops._core.runtime import programs

_WHAT = "a predictor"
_PREFIX = "safeops_"
# Each of these would store our copy as the user's model, or hand the program to an engine that may lack our ops.
_OPTIONS = re.compile(
    r"\| (save_optimized_model|use_optimized_model|collect_shape_range_info|use_tensorrt|use_openvino) +\| (?!false)"
)


class _Guarded(NamedTuple):
    folder: tempfile.TemporaryDirectory[str]  # a predictor's clone reads the file again
    groups: list[records.Group]
    outputs: int  # how many are ours
    device: str


_predictors: ByIdentity[Any, _Guarded | None] = ByIdentity()
"""For each predictor or pool that was made while safeops was on. None if it runs the user's own file."""
_custom_places: ByIdentity[Any, str] = ByIdentity()


def _obstacle(config: Any) -> str | None:
    if config.model_from_memory():
        return "its model is loaded from memory"
    if not ir.IS_SUPPORTED or not config.prog_file().endswith(".json"):
        return "its model is not in the .json format of Paddle 3"
    option = _OPTIONS.search(config.summary())
    if option or config.onnxruntime_enabled():
        return f"its config sets {option[1] if option else 'enable_onnxruntime'}"
    return None


def _place(config: Any) -> Any:
    if config.use_gpu():
        return f"Place(gpu:{config.gpu_device_id()})"
    if config.use_xpu():
        return f"Place(xpu:{config.xpu_device_id()})"
    return _custom_places.get(config, tensors.CPU)


def _use_custom_device(
    original: Callable[..., Any], config: Any, device_type: str, device_id: int = 0, *more: Any, **named: Any
) -> Any:
    """A config does not tell this afterwards."""
    _custom_places[config] = f"Place({device_type}:{device_id})"
    return original(config, device_type, device_id, *more, **named)


def _guarded_copy(config: Any) -> tuple[Any, _Guarded] | None:
    program, place = ir.native.Program(), _place(config)
    tensors.core.deserialize_pir_program(config.prog_file(), program)
    variant = ProgramVariant.now(program, place, False)
    assert variant is not None
    rewriter = Rewriter(program, variant, tensors.CPU)
    rewriter.can_undo, lowering = False, rewriter.lowering
    first = sum(ir.kernel(op) == "fetch" for op in program.global_block().ops)
    rewriter.run()
    with ir.editing(program):
        for position, value in enumerate(lowering.outputs):
            paddle._pir_ops.fetch(value, f"{_PREFIX}{position}", first + position).persistable = True
    if not lowering.groups:
        return None
    folder = tempfile.TemporaryDirectory(prefix="safeops-")
    path = os.path.join(folder.name, os.path.basename(config.prog_file()))
    tensors.core.serialize_pir_program(program, path)
    own = paddle.inference.Config(config)
    own.set_model(path, config.params_file())
    return own, _Guarded(folder, lowering.groups, len(lowering.outputs), variant.device)


def _loaded(config: Any, load: Callable[[Any], Any]) -> tuple[Any, _Guarded | None]:
    reason = _obstacle(config)
    try:
        copy = None if reason else _guarded_copy(config)
        if copy is not None:
            return load(copy[0]), copy[1]
    except Exception as error:
        reason = rewriting.reason(error)
    made = load(config)  # if this fails too, the fault is not ours
    if reason:
        programs.say_unchecked("paddle", _WHAT, reason)
    return made, None


def _is_wanted(config: Any) -> bool:
    return isinstance(config, paddle.inference.Config) and programs.policy_in_force() is not None


def _create(original: Callable[..., Any], config: Any) -> Any:
    if not _is_wanted(config):
        return original(config)
    predictor, guarded = _loaded(config, original)
    _predictors[predictor] = guarded
    return predictor


def _construct(original: Callable[..., Any], made: Any, config: Any, *more: Any) -> None:
    if not _is_wanted(config):
        return original(made, config, *more)  # type: ignore[no-any-return]
    _predictors[made] = _loaded(config, lambda chosen: original(made, chosen, *more))[1]
    return None


def _derive(original: Callable[..., Any], parent: Any, /, *args: Any) -> Any:
    predictor = original(parent, *args)
    if parent in _predictors:
        _predictors[predictor] = _predictors[parent]
    return predictor


def _output_names(original: Callable[..., Any], predictor: Any) -> Any:
    names = original(predictor)
    return [name for name in names if not name.startswith(_PREFIX)] if _predictors.get(predictor) else names


def _run(original: Callable[..., Any], predictor: Any, /, *args: Any, **kwargs: Any) -> Any:
    guarded = _predictors.get(predictor)
    if guarded is None:
        if predictor not in _predictors and programs.policy_in_force() is not None:
            programs.say_unchecked("paddle", _WHAT, "it was made while safeops was off")
        return original(predictor, *args, **kwargs)

    def fetch(position: int) -> Any:
        try:
            return predictor.get_output_handle(f"{_PREFIX}{position}").copy_to_cpu()
        except (RuntimeError, ValueError) as error:
            raise LookupError(position) from error

    try:
        outputs = original(predictor, *args, **kwargs)
    except Exception as error:
        if records.has_stopped(error):
            records.raise_after_stop(guarded.groups, fetch, guarded.device)
        raise
    reason = "a predictor's next run overwrites its record"
    records.hand_over(guarded.groups, fetch(guarded.outputs - 1), fetch, guarded.device, reason)
    return outputs[: -guarded.outputs] if isinstance(outputs, list) else outputs


def install() -> None:
    inference = paddle.inference
    if ir.IS_SUPPORTED:
        patching.wrap(inference.Config, "enable_custom_device", _use_custom_device)
    patching.wrap(inference, "create_predictor", _create)
    patching.wrap(inference.Predictor, "__init__", _construct)
    patching.wrap(inference.Predictor, "clone", _derive)
    patching.wrap(inference.Predictor, "get_output_names", _output_names)
    patching.wrap(inference.Predictor, "run", _run)
    if hasattr(inference.PredictorPool, "retrieve"):  # 2.6 spells it otherwise, and is not guarded anyway
        patching.wrap(inference.PredictorPool, "__init__", _construct)
        patching.wrap(inference.PredictorPool, "retrieve", _derive)
