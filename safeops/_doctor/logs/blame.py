"""Which op a log blames."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from safeops._core import catalog
from safeops._doctor.logs.faults import kernel_ops
from safeops._doctor.logs.scan import Hit

# Each pattern comes with whether the device itself wrote that name, or only the host that noticed the fault.
_OP_PATTERNS = (
    (re.compile(r"(?:Bad(?:Index|Value|Input)|DeviceFault)Error: (\w{1,100}(?:::\w{1,100})?): "), True),
    (re.compile(r"fault\s*op_name\s*= ?([A-Za-z][\w/.-]{0,500})"), True),
    (re.compile(r"Dump\s*node\s*\(([A-Za-z][\w/.-]{0,500})\)"), True),
    (re.compile(r"fault\s*kernel_name\s*= ?([A-Za-z][\w/.-]{0,500})"), True),
    (re.compile(r"\[operator\s*<\s*(\w{1,100})\s*>\s*error"), False),
    (re.compile(r"Launch\s*kernel\s*failed(?::|,\s*(?:kernel\s*full\s*)?name:)\s*([A-Za-z][\w/.-]{0,500})"), False),
    (re.compile(r"current\s*working\s*operator\s*name\s*is\s*(\w{1,100})"), False),
    (re.compile(r"call\s*(aclnn\w{1,100})\s*failed"), False),
    (re.compile(r"(aclnn\w{1,100})\s*call\s*failed"), False),
    (re.compile(r"SyncStream\s*failed\s*for\s*op\s*(\w{1,100})"), False),
    (re.compile(r"phi::(\w{1,100}Kernel)<"), False),
    (re.compile(r"For\s*'(\w{1,100})',\s*the\s*'input_indices'"), False),
)
_DECORATION = re.compile(r"-op\d+.*|_[0-9a-f]{16,}.*|GetWorkspaceSize$|^(aclnn(Inplace)?|te_)")
_VARIANT = re.compile(r"(grad|backward|impl|forward|kernel|cuda|base|op|v?\dd?)+$")


@dataclass(frozen=True)
class Op:
    name: str  # as the log spells it
    from_device: bool

    @property
    def safeops_name(self) -> str | None:
        plain = _DECORATION.sub("", self.name).replace("_", "").lower()
        names = {op.replace("_", ""): op for op in catalog.OPS} | kernel_ops()
        return names.get(plain) or names.get(_VARIANT.sub("", plain))


def op(hits: Sequence[Hit]) -> Op | None:
    """The op named nearest to the first of `hits` that has one, a name from the device before any other."""
    excerpts = [hit.unwrapped for hit in hits]
    for pattern, from_device in _OP_PATTERNS:
        for text, at in excerpts:
            nearest = min(pattern.finditer(text), key=lambda match: abs(match.start() - at), default=None)
            if nearest:
                node = nearest[1].rstrip("/.").rpartition("/")[2]
                return Op(re.sub(r"-op\d+.*", "", node), from_device)
    return None
