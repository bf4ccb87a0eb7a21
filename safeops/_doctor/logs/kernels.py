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
    r"(?:(?:[:(\s]|['\"]?,? ?(?:(?:in|at) )?line[:=]? ?)(?P<line>\d{1,9}))?"
)
_UNNAMED = "A kernel"
_NAMESPACES = {"at": "torch", "c10": "torch", "phi": "paddle", "flash": "flash attention"}
_LAUNCH = re.compile(r"(\w{1,100})\[[^\n]{0,200}\]\(")
_INDUCTORS = re.compile(r"\btriton_(?:poi|red|per|tem|for|spl)_fused\w{0,200}")
_REGISTERED = re.compile(r"\btorch\.ops\.(?!aten\.|higher_order\.)(\w{1,100})\.(\w{1,100})")
# A call into a compiled module, which is how they are usually named.
_COMPILED = re.compile(
    r"(?<![\w.])(?!torch\b|paddle\b|self\.|_C_ops)(?:\w{1,100}\.){0,4}?"
    r"(\w{0,100}(?:_cuda|_gpu|_C|_ext|ext_module|_backend|_kernels?|[a-z]Ops|_ops|_op|CUDA)|MSDA|_?ext)\.(\w{1,100})\("
)
_CALLED = re.compile(r"(?<![\w.])(?!torch\.|F\.|paddle\.|_C_ops\.|self\.)([A-Za-z_][\w.]{0,200})\(")
# A traceback's last call went to compiled code, or it would have a frame. These tell a kernel from a tensor's method.
_KERNEL_WORDS = re.compile(r"(?i)fwd|bwd|forward|_backward|kernel|launch|gemm|attn|_cuda|_gpu|^_|[a-z]GPU")
# ROCm's report of a fault, and a CUDA core dump's.
_REPORTED = re.compile(r"(?:Kernel Name|, kernel): (\w[\w:]{2,500})|#\d+ +0x[0-9a-f]+ in ([\w:]{1,500})[^\n]{0,999}<<<")
_SIGNATURE = re.compile(r"(?:^void |:\d+ in function )([\w:]{0,200}\w)")
_ERROR_IN = re.compile(r"[Ee]rror in (\w{1,100}_\w{1,100}): *$")
_SHARED_OBJECT = re.compile(r"(?<![\w.+/-])([\w.+/-]{0,400}/)([\w+-]{1,100})[\w.-]{0,60}\.so[.\d]{0,12}[()]")
_SYSTEM = re.compile(r"lib(c|pthread|python.*|stdc\+\+|gcc_s|ffi|uc[sx]|open-pal|c10.*)(-\d+)?")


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
        if self.library in (*libraries.FRAMEWORKS, *libraries.RUNTIMES, libraries.GENERATED):
            return False
        return bool(self.name and (self.library or self.is_triton or not self.from_device))

    @property
    def op_name(self) -> str | None:
        """The name to look up among the guarded ops, if the device itself named one of the framework's kernels."""
        return self.name if self.from_device and not self.is_foreign and self.name != _UNNAMED else None

    def __str__(self) -> str:
        owner = "Inductor" if self.library == libraries.GENERATED else self.library
        if self.name is None:
            words = owner or ""
        else:
            sort = "Triton kernel" if self.is_triton else "kernel"
            words = f"A {sort}" if self.name == _UNNAMED else f"{self.name}, a {sort}"
            words += f" of {owner}" if owner else ""
        return words + (f" ({self.place})" if self.place else "")


def at(name: str, file: str, line: str, from_device: bool) -> Kernel:
    """The kernel whose source is `file`. Of those that are written in Python, nearly all are Triton's."""
    library, base = libraries.of_source(file), re.split(r"[/\\]", file)[-1]
    if library is None and (namespace := re.match(r"(\w+)::", name)):
        library = _NAMESPACES.get(namespace[1], namespace[1])
    if _INDUCTORS.match(name):
        library = libraries.GENERATED
    place = f"{base}:{line}" if base and line else base
    is_triton = file.endswith(".py") or library == libraries.GENERATED
    return Kernel(name.rpartition("::")[2] or _UNNAMED, library, place, from_device, is_triton)


def reported(hit: Hit) -> Kernel | None:
    """The kernel that the runtime names just after a fault."""
    text, start = hit.unwrapped
    match = _REPORTED.search(text, start, start + 2000)
    return at(_demangled(match[1] or match[2]), "", "", from_device=True) if match else None


def _demangled(name: str) -> str:
    """`_ZN5aiter4fmoeE` is `aiter::fmoe`: each part follows its length."""
    rest, parts = re.sub(r"^_ZN?L?", "", name), []
    while rest != name and (length := re.match(r"\d{1,3}", rest)):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:] if name.startswith("_ZN") else ""
    return "::".join(parts) or name


def beside(hit: Hit) -> Kernel | None:
    """A library that checks its own launches prints its file with the error, on that line or beside it."""
    text, start = hit.unwrapped
    *_, previous, head = ["", *text[max(0, start - 1000) : start].split("\n")]
    rest, following, *_ = [*text[start : start + 1500].split("\n"), ""]
    line = head + rest
    neighbours = [source for other in (previous, following) for source in _SOURCE.finditer(other)]
    # A neighbour counts only if it ends with the file, which a logger's prefix does not.
    for source in (*_SOURCE.finditer(line), *(item for item in neighbours if not item.string[item.end() :].strip())):
        function = _SIGNATURE.search(source.string)
        number = source["line"] or next(iter(re.findall(r"\b[Ll]ine (\d{1,9})", line)), "")
        kernel = at(function[1] if function else "", source["file"], number, from_device=False)
        if kernel.is_foreign and (kernel.library or source["file"].endswith((".cu", ".cuh", ".hip"))):
            return kernel
    named = _ERROR_IN.search(head)
    return Kernel(named[1], None) if named else None


def in_native_stack(hit: Hit) -> Kernel | None:
    """The innermost library in the stack that a crash prints, other than the system's."""
    text, start = hit.unwrapped
    for match in _SHARED_OBJECT.finditer(text, start, start + 8000):
        if not _SYSTEM.fullmatch(match[2]):
            return Kernel(None, libraries.of_source(match[1]) or match[2], f"{match[2]}.so")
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
        name = launch[1] if launch else _UNNAMED
        return Kernel(name, launcher.library, re.split(r"[/\\]", launcher.place)[-1], is_triton=True)
    if call := _REGISTERED.search(caller.source) or _COMPILED.search(caller.source):
        row = libraries.listed(call[1])
        owner = row.name if row else caller.library or (call[1] if len(call[1]) > 4 else None)
        return Kernel(f"{call[1]}.{call[2]}", owner, place)
    called = _CALLED.findall(caller.source)
    if called and not below and _KERNEL_WORDS.search(called[0]) and not called[0].endswith("synchronize"):
        return Kernel(called[0], caller.library, place)
    if called and below and all(frame.file.endswith("_ops.py") for frame in below):  # an op registered with torch
        return Kernel(called[0], "torch_npu" if "npu" in called[0] else caller.library, place)
    return Kernel(None, caller.library, place) if caller.library else None
