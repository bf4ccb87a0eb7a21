"""What the tracer needs to know of an op, worked out once from its name and schema."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch

from safeops._backends.torch import internals
from safeops._causes.nan.lineage import Traits

# These compute nothing, or finish later on a stream of their own.
_SILENT_LIBRARIES = re.compile(r"_?c10d.*|_dtensor|symm_mem|fsdp|prim|profiler|inductor|safeops")
_ALLOCATES = re.compile(r"(new_)?empty.*|resize.*|set|record_stream|unsafe_view|efficientzerotensor")
_IGNORES_FIRST = re.compile(r"copy|fill|zero|new_.*|.*_like|uniform|normal|bernoulli|random|exponential")
_SELECTS = re.compile(
    r"where|nan.*|fm(ax|in)|a?m(ax|in)(imum)?|clamp.*|topk|sort|kthvalue|median|tri[lu]|.*_(copy|scatter)|"
    r"relu|threshold.*|hardtanh.*|max_pool.*|constant_pad_nd"
)
_OVERFLOWS = re.compile(
    r"add|r?sub|mul|addcmul|lerp|(cum)?(sum|prod)|mean|dot|(add)?mv|(add|b|addb|badd)?mm|convolution.*|(to_)?copy|"
    r"(linalg_vector_)?norm|exp|pow|(index|scatter)_add|linear|matmul|einsum|conv\dd|square|to|type_as"
)
_KEEPS_SIGN = re.compile(r"add|addmm|baddbmm|(to_)?copy|to|type_as")
_TAKES_MASK = re.compile(r".*softmax|.*attention.*")
_HAS_DOMAIN = re.compile(
    r"r?sqrt|log(2|10|1p|it)?|div|reciprocal|pow|exp2?|acosh?|asin|atanh|erfinv|remainder|fmod|xlogy"
)


class Profile(NamedTuple):
    traits: Traits
    is_silent: bool
    may_be_view: bool
    reads: tuple[tuple[int, str], ...]  # the position and name of each argument whose values count
    writes: tuple[tuple[int, str], ...]
    constants: tuple[tuple[int, str], ...]
    has_domain: bool  # it works element by element, and which element failed is worth some launches
    starts_with_constant: bool  # as in `2 ** x`
    is_foreach: bool  # it does the same to each item of its lists


def _holds(argument: Any, *types: str) -> bool:
    return re.sub(r"Optional|List|[][]", "", str(argument.type)) in types


@functools.cache
def profile_of(op: Any) -> Profile:
    schema = internals.schema_of(op)
    full = schema.name.partition("::")[2].strip("_")
    name = full.removeprefix("foreach_").removesuffix("_forward")
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    # Under `inference_mode` a mode gets ops such as `reshape` and `to` whole, and those may copy.
    may_copy = op.is_view and op.namespace == "aten" and internals.has_kernel(op, "CompositeImplicitAutograd")
    reads, writes, constants = [], [], []
    for position, argument in enumerate(schema.arguments):
        slot, is_written = (position, argument.name), argument.alias_info is not None and argument.alias_info.is_write
        if is_written:
            writes.append(slot)
        if _holds(argument, "number", "float"):
            constants.append(slot)
        elif _holds(argument, "Tensor"):
            is_ignored = position == 0 and argument.name == "self" and _IGNORES_FIRST.fullmatch(name)
            reads += [] if is_ignored or (is_written and argument.kwarg_only) else [slot]
    takes_index = any(re.search("ind(ex|ices)|^mask$|^target$", argument.name) for argument in schema.arguments)
    selects = takes_index or (name != "to_copy" and _SELECTS.fullmatch(name))
    flags = (selects, *(pattern.fullmatch(name) for pattern in (_OVERFLOWS, _KEEPS_SIGN, _TAKES_MASK)))
    return Profile(
        Traits(name, *map(bool, flags)),
        bool((is_view and not may_copy) or _ALLOCATES.fullmatch(name) or _SILENT_LIBRARIES.fullmatch(op.namespace)),
        may_copy,
        tuple(reads[:1] if may_copy or name == "type_as" else reads),
        tuple(writes),
        tuple(constants),
        bool(_HAS_DOMAIN.fullmatch(full)),
        bool(constants) and constants[0][0] == 0,
        full.startswith(("foreach_", "fused_ad", "fused_sgd", "amp_foreach")),
    )
