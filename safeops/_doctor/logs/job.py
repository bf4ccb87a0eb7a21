"""What the text around a fault shows of how the job ran, as far as that changes the advice."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from safeops._doctor.logs.faults import Symptom, Unreached, unreached
from safeops._doctor.logs.scan import Hit

# The surest first: an environment's folder may be named after another Python than the one that it holds.
_PYTHON_MINOR = [
    re.compile(r"/lib(?:64)?/python3\.(\d{1,2})/"),
    re.compile(r"(?i)[/\\]python3(\d{1,2})[/\\]{1,2}lib[/\\]"),
    re.compile(r"(?:Python-|Pythonversion:)3\.(\d{1,2})\.\d"),
]
# What makes each launch wait for its kernel, so that a fault is raised at its own call.
_BLOCKING = {"cuda": "CUDA_LAUNCH_BLOCKING=1", "rocm": "AMD_SERIALIZE_KERNEL=3", "npu": "ASCEND_LAUNCH_BLOCKING=1"}


@dataclass(frozen=True)
class Circumstances:
    device: str | None
    blocking: str | None  # the variable for that device
    python: tuple[int, int] | None
    unreached: Unreached | None


def read(seen: Sequence[Symptom], hits: Sequence[Hit]) -> Circumstances:
    near = "".join("".join(hit.before + hit.after for hit in hits).split())
    minor = next(filter(None, (pattern.search(near) for pattern in _PYTHON_MINOR)), None)
    device = next((fault.device for fault in seen if fault.device), None)
    if device == "cuda" and "HIPerror" in near:  # ROCm's errors have CUDA's wording
        device = "rocm"
    is_mindspore = "mindspore" in near or "AscendErrorMessage" in near  # Ascend's variable is torch_npu's alone
    return Circumstances(
        device,
        None if device == "npu" and is_mindspore else _BLOCKING.get(device or ""),
        (3, int(minor[1])) if minor else None,
        next((way for way in unreached() if any("".join(clue.split()) in near for clue in way.clues)), None),
    )
