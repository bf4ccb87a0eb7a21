"""Judge what a log holds: what happened, whether to believe its blame, and what to try next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from safeops._core.policy.patches import Patch
from safeops._doctor.installation.interpreter import OLDEST_FOR_SAFEOPS
from safeops._doctor.installation.versions import dotted
from safeops._doctor.logs import blame, steps, verdicts
from safeops._doctor.logs.faults import Symptom
from safeops._doctor.logs.findings import Findings, gather
from safeops._doctor.logs.frames import Frame
from safeops._doctor.logs.kernels import Kernel

_REMEDIES = {"rewrite": "rewrites {ops}", "cpu": "runs {ops} on the CPU", "hold": "holds the last rate"}
# With these, a kernel may have met bad input.
_IN_A_KERNEL = ("input", "access", "kernel", "vague", "unknown")


@dataclass(frozen=True)
class Diagnosis:
    line: Frame | None = None
    verdict: str | None = None  # None if the log shows no known fault and no patch's symptom
    faults: Sequence[Symptom] = field(default_factory=list)  # the most telling first
    quote: str | None = None
    stated: str | None = None  # the cause, in the vendor's words
    numbers: str | None = None
    op: str | None = None
    kernel: Kernel | None = None
    patches: Sequence[str] = ()
    python: str | None = None  # what to do first, if the job's Python is too old for the steps
    steps: Sequence[str] = ()


def diagnose(blocks: Iterable[str], patches: Sequence[Patch]) -> Diagnosis:
    found = gather(blocks, patches)
    if not isinstance(found, Findings):
        return Diagnosis(line=found)
    faults, kernel = list(found.faults), found.kernel
    fault = faults[0] if faults else None
    named, foreign = _culprit(found)
    known = named.safeops_name if named else None
    ops = (found.cause.ops if found.cause else ()) or (fault.ops if fault else ()) or ([known] if known else [])

    verdict = verdicts.verdict(fault, named, kernel, found.job)
    advice = steps.steps(fault, ops, found.job, found.patches)
    if found.cause:
        verdict, advice = found.cause.verdict, list(found.cause.steps)
    elif fault and fault.kind == "input" and found.values and found.values.is_garbage:
        faults[0] = replace(fault, meaning="an index is far outside its tensor.")
        verdict, advice = verdicts.GARBAGE, list(steps.for_garbage(found.job))
    elif fault and foreign and not fault.steps:
        if fault.kind in _IN_A_KERNEL:
            advice = list(steps.for_a_foreign_kernel(foreign, fault, found.job))
        elif fault.kind == "installation":
            advice = [steps.for_a_foreign_build(foreign), *advice]
    if fault and fault.kind == "access" and found.access:
        verdict = " ".join(filter(None, [verdict, found.access.verdict]))
        advice = [found.access.step] if found.access.step else advice
    advice = steps.fitted(advice, found.job)
    python = _too_old(found.job.python, advice)
    return Diagnosis(
        faults=[fault for fault in faults if fault.kind != "unknown"] or faults,
        quote=found.quote,
        stated=found.stated,
        numbers=str(found.values) if found.values else found.access.numbers if found.access else None,
        op=(fault.subject if fault else None) or _op(named, ops, found.is_assert or bool(found.access)),
        kernel=foreign if found.is_assert else kernel,  # the quote and the op say all of the framework's own
        line=found.line,
        verdict=verdict,
        patches=list(map(_patch, found.patches)),
        python=python,
        steps=[_from_outside(step) for step in advice] if python else advice,
    )


def _culprit(found: Findings) -> tuple[blame.Op | None, Kernel | None]:
    """The framework's op, or else another library's kernel. What the device named outweighs what the host ran."""
    op, kernel = found.op, found.kernel
    if not kernel or (found.faults and found.faults[0].ops) or (op and op.from_device and not kernel.from_device):
        return op, None
    if kernel.is_foreign:
        return None, kernel  # whatever it is called, it is not the op that safeops guards
    if not op and kernel.op_name:
        op = blame.Op(kernel.op_name, from_device=True)
        if not (op.safeops_name or kernel.library):
            return None, kernel
    return op, None


def _op(named: blame.Op | None, ops: Sequence[str], is_kernel: bool) -> str | None:
    ours = " or ".join(f"`{op}`" for op in ops)
    if not named:
        return f"{ours}, which safeops does not guard" if ops and not steps.guarded(ops) else ours or None
    known = named.safeops_name
    if known and known not in ops:
        return f"{named.name} (`{known}`), which safeops guards here as {ours}"
    if known:
        return f"`{known}`" if named.name == known else f"{named.name}, which safeops calls `{known}`"
    # A kernel's name need not be its op's, so it does not show that there is no guard.
    return f"{named.name}, " + ("a kernel that safeops does not know" if is_kernel else "which safeops does not guard")


def _patch(patch: Patch) -> str:
    remedy = _REMEDIES[patch.remedy].format(ops=", ".join(patch.ops))
    limits = f", if {' and '.join(patch.requires)}" if patch.requires else ""
    return (
        f"{patch.name}: {patch.summary.rstrip('.')}. With safeops on, it {remedy} for {patch.framework} on "
        f"{' and '.join(patch.devices)}{limits}. {' '.join(patch.sources)}"
    )


def _too_old(python: tuple[int, int] | None, advice: Sequence[str]) -> str | None:
    if python is None or python >= OLDEST_FOR_SAFEOPS or not any("safeops" in step.lower() for step in advice):
        return None
    return (
        f"The job ran Python {dotted(python)}, where safeops does not install. To run it under safeops, first "
        f"install its framework and safeops in an environment with Python {dotted(OLDEST_FOR_SAFEOPS)} or later. "
        "`safeops doctor --python PATH` checks the old environment as it is; PATH is the job's interpreter."
    )


def _from_outside(step: str) -> str:
    return step.replace(" in the job's environment", "").replace("`safeops doctor`", "`safeops doctor --python PATH`")
