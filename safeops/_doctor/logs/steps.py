"""What to try next. A step promises an exact error only where a guard can give one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from safeops._core import catalog
from safeops._core.policy.patches import Patch
from safeops._doctor.logs.faults import Symptom
from safeops._doctor.logs.job import Circumstances

_DOCTOR = "Run `safeops doctor` in the job's environment."
_REFUSED = "Bad input is then refused at its own line, with its value."
_BY_KIND = {
    "hardware": "Move the job to another device, and have this one checked. No setting helps with this.",
    "installation": _DOCTOR,
    "waiting": "Run `safeops explain` on the other ranks' logs, and start from the rank that failed first.",
}


def guarded(ops: Sequence[str]) -> list[str]:
    """Those of `ops` that have a guard, as the catalog spells them."""
    names = {op.lstrip("_"): op for op in catalog.OPS}
    return [names[op.lstrip("_")] for op in ops if op.lstrip("_") in names]


def steps(fault: Symptom | None, ops: Sequence[str], job: Circumstances, patches: Sequence[Patch]) -> list[str]:
    applies = f" That applies {' and '.join(patch.name for patch in patches)}." if patches else ""
    if fault is None:
        return [_run(job) + applies, "`safeops list` shows whether a patch is active, and if not, why."]
    if fault.kind in _BY_KIND and not fault.steps:
        return [_BY_KIND[fault.kind]]
    if fault.steps:
        return [*fault.steps, *([_run(job) + applies] if patches else [])]
    if fault.kind == "crash":
        return [f"{_DOCTOR} It finds truncated and mismatched libraries.", f"{_run(job)}{applies} {_REFUSED}"]
    if fault.kind == "call":
        return list(_after_a_refused_call(ops, job))
    first, *rest = _to_find_the_input(fault, ops, job)
    return [first + applies, *rest, *_if_the_input_is_valid(fault, ops, job)]


def _run(job: Circumstances, *variables: str | None) -> str:
    """How to run the job under safeops, with any code that the guards cannot reach switched off."""
    way = job.unreached
    command = " ".join(filter(None, [*variables, "safeops run COMMAND"]))
    sentences = [f"No guard reaches {way.code}.", way.action] if way else []
    return " ".join(filter(None, [*sentences, f"Run the job as `{command}`."]))


def _to_find_the_input(fault: Symptom, ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    stop = "stops at its own line" if job.blocking else "is narrowed down to a few lines"
    exact = job.blocking or "SAFEOPS_MODE=debug"
    if guarded(ops) or fault.subject:
        yield f"{_run(job)} {_REFUSED}"
    elif ops and not job.device:
        yield "Just before that line, print the least and the greatest value of the input. A NaN shows in both."
    elif fault.kernels:
        fallback = f"SAFEOPS_FALLBACK={','.join(fault.kernels)}"
        yield f"{_run(job, fallback)} The op then runs on the CPU, which refuses bad input at its own line."
        yield "That error may not give the value, so print the input just before that line."
    elif ops:
        yield f"{_run(job, exact)} The fault then {stop}. Print the op's input just before it."
    else:
        yield (
            f"{_run(job, exact)} Bad input to a guarded op is then refused at its own line, with its value, "
            f"and any other fault {stop}."
        )


def _if_the_input_is_valid(fault: Symptom, ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    names = guarded(ops)
    if fault.subject or (names and not job.unreached and job.device == "cuda"):
        yield "If safeops logs that compiled code or a graph is unchecked, use TORCH_COMPILE_DISABLE=1 and no graphs."
    if not job.device or fault.subject:
        return
    if names:
        yield f"If the input is valid and it still fails, set SAFEOPS_FALLBACK={','.join(names)}."
    if fault.kind != "input":
        device = "cuda" if job.device == "rocm" else job.device  # as torch calls it
        yield "If the cause is still unclear, set SAFEOPS_MODE=debug, which checks each guarded op's kernel."
        yield f"Run `safeops doctor` to check the installation, and `safeops probe --device {device}` for the kernels."


def _after_a_refused_call(ops: Sequence[str], job: Circumstances) -> Iterator[str]:
    if job.blocking:
        yield f"Run the job with {job.blocking}. It then stops at the call that fails, with the runtime's reason."
    yield f"{_DOCTOR} It compares the toolkit with the driver and the framework."
    if names := guarded(ops):
        yield f"{_run(job, 'SAFEOPS_FALLBACK=' + ','.join(names))} That checks the op's input, and runs it on the CPU."
