"""Read compute-sanitizer's report of a bad access: the kernel, and what the address says of the cause."""

from __future__ import annotations

import re
from dataclasses import dataclass

from safeops._doctor.logs import kernels
from safeops._doctor.logs.scan import Hit

_REACH = 8000  # characters; a C++ kernel's signature may take thousands
_WHERE = re.compile(r"={5,}\s+at (?:0x[0-9a-f]{1,16} in )?(.{1,7000}?)\s*(?:={5,}|\n|$)")
_FILE = re.compile(r"(?:^| in )((?:[A-Z]:)?[^\s:]{1,500}\.\w{1,4}):(\d{1,9}):?")
_NAME = re.compile(r"(?:void )?([A-Za-z_][\w:]{0,300})")
_ANONYMOUS = re.compile(r"(?:<unnamed>|\(anonymous namespace\)|_GLOBAL__N_\w{1,200})::")
_ADDRESS = re.compile(r"(?:Address|Access (?:to|at)) 0x([0-9a-f]{1,16}) is (out of bounds|misaligned)")
_NEAREST = re.compile(
    r"is ([\d,.]{1,26}) bytes (before|after) the nearest allocation at 0x[0-9a-f]{1,16} of size ([\d,.]{1,26})"
)
_FAR = 2**20  # bytes: more than a block of threads overshoots by


@dataclass(frozen=True)
class Access:
    kernel: kernels.Kernel | None
    numbers: str | None = None
    verdict: str | None = None
    step: str | None = None


def read(hit: Hit) -> Access:
    text, start = hit.unwrapped
    text = text[start : start + _REACH].partition("Saved host backtrace")[0]
    kernel, address, nearest = _kernel(text), _ADDRESS.search(text), _NEAREST.search(text)
    if address and address[2] == "misaligned":
        return Access(
            kernel,
            f"The address 0x{address[1]} is misaligned.",
            "Likely the kernel got a view that starts in the middle of a tensor, or has strides that it cannot take.",
            "Pass the kernel a fresh, contiguous copy of each tensor. If that cures it, look for the slice.",
        )
    if address and int(address[1], 16) < _FAR:
        return Access(
            kernel,
            f"The address was 0x{address[1]}.",
            "Likely the kernel got a null pointer: a tensor that is empty, absent or already freed.",
            "Just before the launch, print the shape and the device of each tensor that the kernel gets.",
        )
    if not nearest:
        return Access(kernel)
    distance, size = (int(re.sub(r"\D", "", nearest[group]) or 0) for group in (1, 3))
    numbers = f"The address is {distance:,} bytes {nearest[2]} the nearest allocation, which has {size:,} bytes."
    if distance >= _FAR and size > 2**31:
        return Access(
            kernel,
            numbers,
            "Likely a 32-bit offset overflowed: the address is far outside a tensor of over 2 GiB. Valid input "
            "can cause that, so a check of the indices will not find it.",
            "Compute the kernel's offsets in 64 bits"
            + (", as with `tl.program_id(0).to(tl.int64)`" if kernel and kernel.is_triton else "")
            + ", or try a later release of its library. Until then, split the call so that each tensor is under 2 GiB.",
        )
    if distance >= 2**30:
        return Access(kernel, numbers, "Likely an index is wild or, if a tensor has over 2 GiB, an offset overflowed.")
    cause = "a wild index or pointer" if distance >= _FAR else "an index just out of range, or a missing bounds mask"
    return Access(kernel, numbers, f"Likely the cause is {cause}.")


def _kernel(text: str) -> kernels.Kernel | None:
    """Older releases print `0x10 in FILE:LINE:NAME`, and newer ones `NAME+0x10 in FILE:LINE`."""
    where = _WHERE.search(text)
    if not where:
        return None
    file = _FILE.search(where[1])
    name = _NAME.match(_ANONYMOUS.sub("", where[1].replace(file[0], "") if file else where[1]))
    path, line = file.groups() if file else ("", "")
    return kernels.at(name[1] if name else "", path, line, from_device=True) if name or file else None
