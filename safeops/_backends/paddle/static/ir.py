"""How to read and edit PIR, the form that programs have since Paddle 3. Most of it is private to Paddle."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from safeops._backends.paddle import tensors
from safeops._core.runtime.location import Line

IS_SUPPORTED = hasattr(tensors.core, "deserialize_pir_program")  # 2.6 has an early PIR, which it does not use
native: Any = getattr(tensors.core, "pir", None)
Op = Any
Value = Any
Block = Any
Program = Any

_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in (.*)')
_COMPILER = "from_func_spec"  # the function of `to_static` that calls the user's
_ALIASES = ("share_data_",)  # marked as in place, but they write nothing


def is_value(thing: object) -> bool:
    return IS_SUPPORTED and isinstance(thing, native.Value)


def walk(block: Block) -> Iterator[Op]:
    """Each op, followed by those in its branches or its loop."""
    for op in block.ops:
        yield op
        if op.num_regions():
            for inner in op.blocks():
                yield from walk(inner)


def kernel(op: Op | None) -> str:
    return "" if op is None else str(op.name().partition(".")[2])


def next_id() -> int:
    """Paddle numbers its ops as it makes them. Each op that is made after this call has a higher number."""
    program = native.Program()
    return int(program.global_block().parent_op.id())


def constant(value: Value) -> Any:
    """The number or the list that a value always is, or None."""
    op = value.get_defining_op()
    return op.attrs()["value"] if kernel(op) in ("full", "full_int_array") else None


def members(value: Value) -> list[Any]:
    """The operands of the op that makes a list of tensors."""
    op = value.get_defining_op()
    return list(op.operands()) if kernel(op) == "combine" else []


def _is_in_place(op: Op) -> bool:
    name: str = op.name()
    if name == "pd_op.assign_value_":  # this is also how Paddle makes a constant
        return kernel(op.operand_source(0).get_defining_op()) != "full" or not op.operand_source(0).has_one_use()
    return name.endswith("_") and name.startswith("pd_op.")


def written_operands(op: Op) -> list[int]:
    if not _is_in_place(op) or kernel(op) in _ALIASES:
        return []
    if is_norm(op) and op.attrs().get("is_test") and not op.attrs().get("trainable_statistics"):
        return []
    return list(native.get_op_inplace_info(op).values())


def is_norm(op: Op) -> bool:
    return "batch_norm" in op.name()


def storage(value: Value) -> Value:
    """The value that first had this one's memory, before any op changed it in place."""
    op = value.get_defining_op()
    while op is not None and _is_in_place(op):
        source = native.get_op_inplace_info(op).get(value.index())
        if source is None:
            break
        value = op.operand_source(source)
        op = value.get_defining_op()
    return value


def writes(op: Op) -> list[Value]:
    """The storage that an op changes. A loop may change each variable that it carries."""
    if kernel(op) == "while":
        body = op.as_while_op().body()
        inside = {value.hash() for inner in walk(body) for value in writes(inner)}
        return [storage(given) for given, own in zip(op.operands_source()[1:], body.args()) if own.hash() in inside]
    targets = (op.operand_source(position) for position in written_operands(op))
    return [storage(each) for target in targets if target.initialized() for each in unpacked(target)]


def unpacked(value: Value) -> list[Value]:
    return [member.source() for member in members(value)] or [value]


def lines(op: Op) -> list[Line]:
    """The Python stack that made an op, innermost first, as far as the compiler. A saved op has lost it."""
    return parsed_lines(op.callstack if op.has_attr("op_callstack") else [])


def parsed_lines(stack: list[str]) -> list[Line]:
    found = []
    for entry in reversed(stack):
        frame = _FRAME.fullmatch(entry)
        if frame and frame[3].endswith(_COMPILER):
            break
        if frame:
            found.append(Line(frame[1], int(frame[2])))
    return found


def current_lines() -> list[Line]:
    """The same for the code that is running. `to_static` runs a rewritten copy of the user's source."""
    origins = sys.modules["paddle.jit.dy2static.origin_info"].global_origin_info_map
    found = []
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name.endswith(_COMPILER):
            break
        origin = origins.get((frame.f_code.co_filename, number))
        found.append(Line(*origin.location.line_location) if origin else Line(frame.f_code.co_filename, number))
    return found


def layer_type(op: Op) -> str | None:
    """The class of the layer that made an op. Paddle adds a number to it, from that class's second use on."""
    names = op.attrs().get("struct_name", "").strip("/")
    return re.sub(r"_\d+$", "", names.rpartition("/")[2]) or None


@contextmanager
def editing(program: Program) -> Iterator[None]:
    """Paddle's functions add ops to `program` in here, outside autocast."""
    autocast = tensors.core._get_amp_attrs()
    level, autocast._amp_level = autocast._amp_level, tensors.core.AmpLevel.O0
    try:
        with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
            yield
    finally:
        autocast._amp_level = level


@contextmanager
def before(op: Op) -> Iterator[None]:
    point = native.get_current_insertion_point()
    native.set_insertion_point(op)
    try:
        yield
    finally:
        native.set_insertion_point(point)


def only_if(condition: Value, fill: Callable[[Block], Any]) -> Value:
    """Add an `if`, at which a device waits for the condition. Its result is that condition again.

    The predictor removes an `if` whose result is not used.
    """
    branch = native.build_if_op(condition)
    with branch.true_block():
        fill(branch.true_block())
    for block, is_taken in ((branch.true_block(), True), (branch.false_block(), False)):
        with block:
            native.cf_yield([paddle.full([1], is_taken, "bool")])
    branch.update_output()
    (result,) = branch.results()
    result.stop_gradient = True
    return result


def full_like(value: Value, number: float) -> Value:
    """Paddle's public function warns that a value has no place."""
    return paddle._C_ops.full_like(value, number, value.dtype, tensors.core.Place())


def store(value: Value, variable: Value) -> None:
    paddle._C_ops.assign_out_(value, variable)


def variable(dtype: Any) -> Value:
    """A flat tensor that starts each run as [0]. Plain zeros would be folded into a constant by the predictor."""
    made = paddle._C_ops.assign_out_(paddle.zeros([1], dtype), paddle.ones([1], dtype))
    made.stop_gradient = True
    return made
