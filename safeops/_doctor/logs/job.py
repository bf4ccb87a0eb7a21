"""What a log shows of how the job ran, as far as that changes the advice."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from safeops._doctor.logs.faults import Compiled, Symptom, compiled_code
from safeops._doctor.logs.frames import EXPORTERS
from safeops._doctor.logs.scan import Hit, Phrase, phrase

# The surest first: an environment's folder may be named after another Python than the one that it holds.
_PYTHON_MINOR = [
    re.compile(r"/lib(?:64)?/python3\.(\d{1,2})/"),
    re.compile(r"(?i)[/\\]python3(\d{1,2})[/\\]{1,2}lib[/\\]"),
    re.compile(r"(?:Python-|Pythonversion:)3\.(\d{1,2})\.\d"),
]
# Signs of each framework, in text without white space. A bare name is none, since folders are called anything.
_FRAMEWORKS = {
    "paddle": r"paddle[/\\]+(?:phi|fluid|base|nn|tensor|jit)\b|\(External\)"
    r"|\[operator<|paddle\.\w|phi::|Paddleinstallation",
    "mindspore": r"mindspore[/\\.]|AscendErrorMessage|kernel_graph|Execgraphfailed|Dumpnode|SyncStreamfailed",
    "torch": r"packages[/\\]+torch|torch\.\w|torch_npu|THCudaCheck"
    r"|TritonError|ATen|aten[/:]|c10|TORCH_|torchinductor|PTAcall|ERR\d{5}",
    "JAX": r"jaxlib|packages/jax/",
    "TensorFlow": r"tensorflow[/.](?:core|python|stream_executor|compiler)",
    "CuPy": r"cupy_backends|cupy[/.]cuda",
    "ONNX Runtime": r"ONNXRuntimeError|onnxruntime::",
    "ggml": r"ggml[-_](?:cuda|cann|backend)",
    "Numba": r"numba[/.]cuda",
}
_GUARDED = ("paddle", "mindspore", "torch")
# What makes each launch wait for its kernel, so that a fault is raised at its own call.
_BLOCKING = {"cuda": "CUDA_LAUNCH_BLOCKING=1", "rocm": "AMD_SERIALIZE_KERNEL=3", "npu": "ASCEND_LAUNCH_BLOCKING=1"}
# torch puts its advice to set the variable between these two lines, unless it is set.
_WAS_BLOCKING = re.compile(
    r"CUDAerror:[a-z-]{5,60}(?:Searchfor`.{0,200}?information\.)?Compilewith`?TORCH_USE_CUDA_DSA"
    r"|(?:CUDA|ASCEND)_LAUNCH_BLOCKING=1(?:\w{1,40}=\S{1,20}?){0,3}(?:python|torchrun|safeopsrun)"
)

# These are looked for in the whole log.
SAFEOPS_ON, SAFEOPS_ABSENT = "safeops was on", "safeops did not load"
SIGNS = {
    SAFEOPS_ON: [
        *map(phrase, ["safeops summary (", "SafeOpsWarning:", "WARNING:safeops:", "import safeops.auto"]),
        Phrase(r"[/\\]safeops[/\\]+_(?!cli)|safeops run (?!COMMAND)[-\w]|(?m:^|\] )safeops: [a-z]", (b"safeops",)),
    ],
    SAFEOPS_ABSENT: [Phrase(r"safeops run: .{1,500} is not guarded", (b"safeopsrun:",))],
}


@dataclass(frozen=True)
class Circumstances:
    device: str | None
    framework: str | None
    blocking: str | None  # the variable for that device and framework
    was_blocking: bool
    under_safeops: bool
    python: tuple[int, int] | None
    compiled: Compiled | None

    @property
    def can_be_guarded(self) -> bool:
        return self.framework is None or self.framework in _GUARDED


def read(seen: Sequence[Symptom], hits: Sequence[Hit], signs: Collection[object]) -> Circumstances:
    near = "".join("".join(hit.before + hit.after for hit in hits).split())
    own = EXPORTERS.sub("", near)
    minor = next(filter(None, (pattern.search(own) for pattern in _PYTHON_MINOR)), None)
    device = next((fault.device for fault in seen if fault.device), None)
    if device == "cuda" and ("HIPerror" in near or "Error[HIP]" in near):  # ROCm's errors have CUDA's wording
        device = "rocm"
    framework = _framework("".join(hits[0].before[-1500:].split() + hits[0].after[:500].split())) or _framework(near)
    ways = (way for way in compiled_code() if framework in (None, way.framework))
    compiled = next((way for way in ways if any("".join(clue.split()) in near for clue in way.clues)), None)
    return Circumstances(
        device=device,
        framework=framework,
        # Ascend's variable is torch_npu's alone.
        blocking=None if device == "npu" and framework not in (None, "torch") else _BLOCKING.get(device or ""),
        was_blocking=bool(_WAS_BLOCKING.search(near)) and not compiled,
        under_safeops=SAFEOPS_ON in signs and SAFEOPS_ABSENT not in signs,
        python=(3, int(minor[1])) if minor else None,
        compiled=compiled,
    )


def _framework(text: str) -> str | None:
    """The one with the most signs: a job may import others that it does not run on."""
    counts = {name: len(re.findall(signs, text)) for name, signs in _FRAMEWORKS.items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
