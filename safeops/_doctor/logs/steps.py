"""What to try next. A step must be one that can work for this framework, and for how the job ran."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from safeops._core import catalog
from safeops._core.policy.patches import Patch
from safeops._doctor.logs import libraries
from safeops._doctor.logs.faults import Symptom
from safeops._doctor.logs.job import Circumstances
from safeops._doctor.logs.kernels import Kernel

_DOCTOR = "Run `safeops doctor` in the job's environment."
_REFUSED = "Bad input is then refused at its own line, with its value."
_BY_KIND = {
    "hardware": "Move the job to another device, and have this one checked. No setting helps with this.",
    "installation": _DOCTOR,
    "waiting": "Run `safeops explain` on the other ranks' logs, and start from the rank that failed first.",
}
_RUN = re.compile(r"Run the job as `([^`]*?) ?safeops run COMMAND`")
_FOR_TORCH = re.compile(r"TORCH_|ASCEND_LAUNCH_BLOCKING|\btorch\.|aten::")


def guarded(ops: Sequence[str]) -> list[str]:
    """Those of `ops` that have a guard, as the catalog spells them."""
    names = {op.lstrip("_"): op for op in catalog.OPS}
    return [names[op.lstrip("_")] for op in ops if op.lstrip("_") in names]


def fitted(advice: Iterable[str], job: Circumstances) -> list[str]:
    """Without what only torch can do, and without `safeops run` where it was on already or cannot help."""
    kept = []
    for step in advice:
        if job.framework not in (None, "torch") and _FOR_TORCH.search(step):
            continue
        if (run := _RUN.search(step)) and (job.under_safeops or not job.can_be_guarded):
            if not run[1]:
                continue
            step = step.replace(run[0], f"Run the job again with `{run[1]}`")
        kept.append(step)
    return kept or [_DOCTOR]


def steps(fault: Symptom | None, ops: Sequence[str], job: Circumstances, patches: Sequence[Patch]) -> list[str]:
    applies = f" That applies {' and '.join(patch.name for patch in patches)}." if patches else ""
    if fault is None:
        return [_run() + applies, "`safeops list` shows whether a patch is active, and if not, why."]
    if fault.kind in _BY_KIND and not fault.steps:
        return [_BY_KIND[fault.kind]]
    if fault.steps:
        return [*fault.steps, *([_run() + applies] if patches else [])]
    if fault.kind == "crash":
        return [f"{_DOCTOR} It finds truncated and mismatched libraries.", f"{_run()}{applies} {_REFUSED}"]
    if fault.kind == "call":
        return list(_after_a_refused_call(ops, job))
    if not job.can_be_guarded:
        return [f"safeops does not guard {job.framework}. {_stop(job) or ''}".strip(), *_sanitize(job), _DOCTOR]
    first, *rest = _to_find_the_input(fault, ops, job)
    return [first + ("" if job.under_safeops else applies), *rest, *_if_the_input_is_valid(fault, ops, job)]


def for_a_foreign_kernel(kernel: Kernel, fault: Symptom, job: Circumstances) -> Iterator[str]:
    """Neither a built-in guard nor a fallback reaches such a kernel."""
    row = libraries.listed(kernel.library)
    hint = row.hint if row and row.hint else "Each index and offset must be within its tensor."
    yield (
        f"Check the kernel's arguments just before the call. {hint} Every tensor must be on the current device, "
        "with the dtype and the layout that the kernel expects."
    )
    if not kernel.from_device and (stop := _stop(job)):
        yield f"{stop} If that is another line, this kernel only noticed the fault."
    if job.can_be_guarded:
        yield "To have its indices checked on every call, declare them with `safeops.checked`."
    if fault.kind != "input":
        yield "If only large inputs fail, suspect a 32-bit offset. Split the call, or try a later release."
    if not kernel.from_device:
        yield from _sanitize(job)


def for_a_foreign_build(kernel: Kernel) -> str:
    return (
        f"Install a build of {kernel.library or 'this extension'} that fits this GPU and driver, or build it on this "
        "machine. If it does not support this GPU at all, switch it off."
    )


def for_garbage(job: Circumstances) -> Iterator[str]:
    if job.can_be_guarded:
        yield f"{_run()} The value is then refused at the line that uses it."
    yield (
        "Follow that tensor back to where it is made. Look for memory that is never filled (`empty`), a copy that "
        "is read before it ends, a NaN cast to an integer, and data read as the wrong dtype."
    )
    if job.device and job.can_be_guarded:
        yield _eagerly(job, "If an op on the device makes it, set SAFEOPS_MODE=debug, which checks guarded kernels.")


def _run(*variables: str | None) -> str:
    return f"Run the job as `{' '.join(filter(None, [*variables, 'safeops run COMMAND']))}`."


def _eagerly(job: Circumstances, step: str) -> str:
    """For a step that reaches only ops that run one by one."""
    way = job.compiled
    return f"{step} That does not reach {way.code}, so first {way.action}." if way else step


def _stop(job: Circumstances) -> str | None:
    if job.blocking and not job.was_blocking:
        return _eagerly(job, f"Run the job with {job.blocking}, which stops it at the launch that faults.")
    return None


def _sanitize(job: Circumstances) -> Iterator[str]:
    if job.device == "cuda":
        uncached = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 " if job.framework == "torch" else ""
        yield (
            f"Run a short job as `{uncached}compute-sanitizer COMMAND`, and give its output to `safeops explain`. "
            "It names the kernel and the address."
        )


def _to_find_the_input(fault: Symptom, ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    stop = "stops at its own line" if job.blocking else "is narrowed down to a few lines"
    exact = None if job.was_blocking else job.blocking or "SAFEOPS_MODE=debug"
    if (guarded(ops) or fault.subject) and job.under_safeops:
        yield (
            "safeops was on and did not refuse this input. Check with `safeops list` that the op is guarded on this "
            "device, and look in the log for a line that says which code is not checked."
        )
    elif guarded(ops) or fault.subject:
        yield f"{_run()} {_REFUSED}"
    elif (ops and not job.device) or (job.was_blocking and job.under_safeops):
        yield "Just before that line, print the least and the greatest value of the input. A NaN shows in both."
    elif fault.kernels:
        fallback = f"SAFEOPS_FALLBACK={','.join(fault.kernels)}"
        yield _eagerly(job, f"{_run(fallback)} The op then runs on the CPU, which refuses bad input at its own line.")
        yield "That error may not give the value, so print the input just before that line."
    elif job.under_safeops:
        yield _eagerly(job, f"safeops was on, so suspect an op that has no guard. {_run(exact)} The fault then {stop}.")
    elif ops and exact:
        yield _eagerly(job, f"{_run(exact)} The fault then {stop}. Print the op's input just before it.")
    else:
        others = f", and any other fault {stop}" if exact else ""
        step = f"{_run(exact)} Bad input to a guarded op is then refused at its own line, with its value{others}."
        way = job.compiled
        yield f"{step} To locate a fault inside {way.code}, also {way.action}." if way else step


def _if_the_input_is_valid(fault: Symptom, ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    names, way = guarded(ops), job.compiled
    if way and (names or fault.subject):
        yield f"If safeops logs that {way.code} is not checked, {way.action}."
    if not job.device or fault.subject:
        return
    if names:
        inside = f" If that changes nothing in {way.code}, also {way.action}." if way else ""
        yield f"If the input is valid and it still fails, set SAFEOPS_FALLBACK={','.join(names)}.{inside}"
    if fault.kind != "input":
        device = "cuda" if job.device == "rocm" else job.device  # as torch calls it
        if job.was_blocking:
            yield from _sanitize(job)
        if job.blocking or names:  # or else the first step has set it
            yield "If the cause is still unclear, set SAFEOPS_MODE=debug, which checks each guarded op's kernel."
        yield f"Run `safeops doctor` to check the installation, and `safeops probe --device {device}` for the kernels."


def _after_a_refused_call(ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    if job.blocking and not job.was_blocking:
        yield f"Run the job with {job.blocking}. It then stops at the call that fails, with the runtime's reason."
    yield f"{_DOCTOR} It compares the toolkit with the driver and the framework."
    if names := guarded(ops):
        yield f"{_run('SAFEOPS_FALLBACK=' + ','.join(names))} That checks the op's input, and runs it on the CPU."
