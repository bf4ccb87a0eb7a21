"""Which kernel a log names, and whose it is: from a tool's report, an assert, a source path or a traceback."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from safeops._doctor.logs import libraries
from safeops._doctor.logs.frames import Frame
from safeops._doctor.logs.scan import Hit

_SOURCE = re.compile(
    r"(?<![^\s(\[\"'=])(?P<file>(?:[A-Z]:)?[\w.+/\\-]{1,400}\.(?:cuh?|h|hpp|cpp|cc|hip))\b"
    r"(?:(?:[:(\s]|['\"]?,? ?(?:(?:in|at) )?line:? ?)(?P<line>\d{1,9}))?"
)
_LAUNCH = re.compile(r"(\w{1,100})\[[^\n]{0,200}\]\(")
_INDUCTORS = re.compile(r"\btriton_(?:poi|red|per|tem|for|spl)_fused\w{0,200}")
_REGISTERED = re.compile(r"\btorch\.ops\.(?!aten\.|higher_order\.)(\w{1,100})\.(\w{1,100})")
# A call into a compiled module, which is how they are usually named.
_COMPILED = re.compile(
    r"(?<![\w.])(?!torch\b|paddle\b|self\.|_C_ops)(?:\w{1,100}\.){0,4}?"
    r"(\w{0,100}(?:_cuda|_gpu|_C|_ext|ext_module|_backend|_kernels?|[a-z]Ops|_ops|_op|CUDA)|MSDA|_?ext)\.(\w{1,100})\("
)
_CALLED = re.compile(r"([A-Za-z_][\w.]{0,200})\(")
# These wait for the device or move data, so they meet the faults of other kernels.
_NOTICES = re.compile(r"synchronize|\.(?:item|cpu|cuda|to|tolist|numpy|backward|replay)\(|\btorch\.(?!ops\.)")


@dataclass(frozen=True)
class Kernel:
    name: str | None  # None if the log shows only the library
    library: str | None
    place: str = ""
    from_device: bool = False  # or else the host was only in this code when it noticed the fault
    is_triton: bool = False

    @property
    def is_foreign(self) -> bool:
        """Whether it is no kernel of the framework's, so that neither a built-in guard nor a fallback reaches it."""
        if self.library in (*libraries.FRAMEWORKS, libraries.GENERATED, "CANN"):
            return False
        return bool(self.name and (self.library or self.is_triton or not self.from_device))

    def __str__(self) -> str:
        owner = "Inductor" if self.library == libraries.GENERATED else self.library
        if self.name is None:
            words = owner or ""
        elif self.is_triton:
            words = f"{self.name}, a Triton kernel" + (f" of {owner}" if owner else "")
        else:
            words = self.name + (f", of {owner}" if owner else "")
        return words + (f" ({self.place})" if self.place else "")


def at(name: str, file: str, line: str, from_device: bool) -> Kernel:
    """The kernel whose source is `file`. Of those that are written in Python, nearly all are Triton's."""
    library, base = libraries.of_source(file), re.split(r"[/\\]", file)[-1]
    if library is None and (namespace := re.match(r"(\w+)::", name)):
        library = {"at": "torch", "c10": "torch", "phi": "paddle", "flash": "flash attention"}.get(
            namespace[1], namespace[1]
        )
    if _INDUCTORS.match(name):
        library = libraries.GENERATED
    place = f"{base}:{line}" if base and line else base
    is_triton = file.endswith(".py") or library == libraries.GENERATED
    return Kernel(name.rpartition("::")[2] or base.partition(".")[0], library, place, from_device, is_triton)


def beside(hit: Hit) -> Kernel | None:
    """A library that checks its own launches prints its file with the error, on that line or the one before."""
    text, start = hit.unwrapped
    *_, previous, head = ["", *text[max(0, start - 1000) : start].split("\n")]
    line = head + text[start : start + 600].partition("\n")[0]
    for source in (*_SOURCE.finditer(line), *_SOURCE.finditer(previous if len(previous.split()) <= 2 else "")):
        kernel = at("", source["file"], source["line"] or "", from_device=False)
        if kernel.is_foreign and (kernel.library or source["file"].endswith((".cu", ".cuh", ".hip"))):
            return kernel
    return None


def in_traceback(frames: Sequence[Frame]) -> Kernel | None:
    """The kernel that the innermost frames launch, or failing that the innermost library."""
    callers = [index for index, frame in enumerate(frames) if frame.library not in libraries.PLUMBING]
    below = frames[callers[-1] + 1 :] if callers else frames
    if fused := next(filter(None, (_INDUCTORS.search(frame.source) for frame in below)), None):
        return Kernel(fused[0], libraries.GENERATED, is_triton=True)
    if not callers:
        return None
    caller = frames[callers[-1]]
    place = re.split(r"[/\\]", caller.place)[-1]
    if any(frame.library == libraries.TRITON for frame in below):
        # Autotuners and decorators stand between a launch and Triton.
        launcher = next((frame for frame in reversed(frames) if _LAUNCH.search(frame.source)), caller)
        launch = _LAUNCH.search(launcher.source)
        name = launch[1] if launch else f"The kernel that {caller.function or 'this line'} launches"
        return Kernel(name, launcher.library, re.split(r"[/\\]", launcher.place)[-1], is_triton=True)
    if call := _REGISTERED.search(caller.source) or _COMPILED.search(caller.source):
        row = libraries.listed(call[1])
        owner = row.name if row else caller.library or (call[1] if len(call[1]) > 4 else None)
        return Kernel(f"{call[1]}.{call[2]}", owner, place)
    if not caller.library:
        return None
    called = _CALLED.search(caller.source)
    launches = libraries.listed(caller.library) and called and not below and not _NOTICES.search(caller.source)
    return Kernel(called[1] if called and launches else None, caller.library, place)
