"""How far to believe the op and the line that a log blames."""

from __future__ import annotations

from safeops._doctor.logs.blame import Op
from safeops._doctor.logs.faults import Symptom
from safeops._doctor.logs.job import Circumstances
from safeops._doctor.logs.kernels import Kernel

_BY_KIND = {
    "hardware": "Do not blame the code or its input: this is a fault of the hardware, and no guard helps.",
    "refused": "Trust the message in the log: safeops made the check itself.",
    "stated": "Believe the quoted cause: the vendor's own code gives it. Any other error here only follows from it.",
    "access": "Trust the kernel: the sanitizer caught it in the act.",
    "installation": "Do not blame the code: this is a fault of the installation, met by the first call that needed it.",
    "resource": "The line is only where the resource ran out.",
    "call": "Trust the op, unless the device had faulted before it. Do not trust the line: launches are queued.",
    "waiting": "Do not trust the line: this rank was only waiting, and the cause is likely on another.",
    "crash": "A crash says little of its cause. At start-up, suspect a library; later, an index out of bounds.",
}
GARBAGE = (
    "A value this large is likely garbage memory, not a vocabulary or a class count that does not match. "
    "The op only read it, and a larger table will not help."
)


def verdict(fault: Symptom | None, named: Op | None, kernel: Kernel | None, job: Circumstances) -> str:
    if fault is None:
        return "The log has a patch's symptom, but no error code that safeops knows."
    if settled := fault.verdict or _BY_KIND.get(fault.kind):
        return settled
    if fault.kind == "input" and not job.device:
        return "Trust the op and the line: the host made this check at the call."
    if job.was_blocking:
        return (
            "Each launch waited for its kernel, so the fault is at this line, or in an extension's kernel just before "
            "it: one that does not check its own launch leaves the error to the next op."
        )
    if fault.kind == "input":
        return (
            "Trust the op: its own kernel's check failed. That is no proof that your input was bad: the check, or an "
            "earlier kernel, can be wrong. Do not trust the line: the device reports late."
        )
    if named and named.from_device:
        return (
            "Trust the op: the device named it. Do not trust the line: the device reports late, so the call "
            "at fault may be an earlier one. The log cannot tell bad input from a bad kernel."
        )
    if kernel and kernel.from_device:
        return "Trust the kernel: the device named it. The log cannot tell bad input from a bad kernel."
    if kernel and kernel.is_foreign:
        return (
            "Suspect this kernel: it is not the framework's own, and such kernels seldom check their input. That is "
            "not proved, since the device reports late and an earlier kernel may be at fault."
        )
    return (
        "Trust neither an op nor a line in this log: the device reports late, to whichever call waits for it "
        "next, and every call after that fails too."
    )
