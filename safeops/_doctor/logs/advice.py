"""Judge what a log holds: what happened, whether to believe its blame, and what to try next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from safeops._core.policy.patches import Patch
from safeops._doctor.installation.interpreter import OLDEST_FOR_SAFEOPS
from safeops._doctor.installation.versions import dotted
from safeops._doctor.logs import blame, frames, job, kernels, numbers, quotes, sanitizer, steps, verdicts
from safeops._doctor.logs.faults import KINDS, Cause, Symptom, assert_forms, causes, faults
from safeops._doctor.logs.scan import Hit, Phrase, first_hits, phrase

_REMEDIES = {"rewrite": "rewrites {ops}", "cpu": "runs {ops} on the CPU", "hold": "holds the last rate"}
# With these the cause is known, so whatever else the log holds is only their consequence.
_CONCLUSIVE = ("hardware", "refused", "stated")
# The words of these say more than the table can.
_QUOTED = ("refused", "input", "stated", "access", "call", "unknown")
# With these it matters whose kernel ran.
_IN_A_KERNEL = ("input", "access", "kernel", "vague", "unknown")
_TRACEBACK = "the log's first traceback"


@dataclass(frozen=True)
class Diagnosis:
    faults: Sequence[Symptom]  # the most telling first
    quote: str | None
    stated: str | None  # the cause, in the vendor's words
    numbers: str | None
    op: str | None
    kernel: kernels.Kernel | None
    line: frames.Frame | None
    verdict: str
    patches: Sequence[str]
    python: str | None  # what to do first, if the job's Python is too old for the steps
    steps: Sequence[str]


def diagnose(blocks: Iterable[str], patches: Sequence[Patch]) -> Diagnosis | None:
    """None if the log shows no known fault and no patch's symptom."""
    wanted: dict[Symptom | Patch | str, Sequence[Phrase]] = {fault: fault.phrases for fault in faults()}
    wanted.update({patch: [phrase(text, any_case=True) for text in patch.symptoms] for patch in patches})
    wanted.update({**job.SIGNS, _TRACEBACK: [phrase("Traceback (most recent call last)")]}.items())
    found = first_hits(blocks, wanted)
    phrases = [item for key in found if not isinstance(key, str) for item in wanted[key]]
    if not phrases:
        return None
    located, assertion = _ranked({key: hit for key, hit in found.items() if isinstance(key, Symptom)})
    seen = list(located)
    fault = seen[0] if seen else None
    kind = fault.kind if fault else None
    matched = [key for key in found if isinstance(key, Patch) and kind not in _CONCLUSIVE]
    hits = [*located.values(), *(found[patch] for patch in matched)]
    # A flood of asserts can put the traceback out of every fault's reach.
    later = [hit for key, hit in found.items() if key == _TRACEBACK and hit.position > hits[0].position]
    tracebacks = frames.tracebacks([*hits, *later], phrases)

    circumstances = job.read(seen, [*hits, *later], found)
    cause = _cause(seen[:1] if kind in _CONCLUSIVE else seen, hits)
    access = next((sanitizer.read(hit) for key, hit in located.items() if key.kind == "access"), None)
    kernel = _kernel(assertion, access, hits, tracebacks) if kind != "refused" else None
    if fault and fault.subject:
        kernel = None
    named = _named(fault, assertion, hits)
    if kernel and kernel.op_name and not named and not (fault and fault.ops):
        named = blame.Op(kernel.op_name, from_device=True)
    is_foreign = bool(kernel and kernel.is_foreign and kind in _IN_A_KERNEL and not (fault and fault.ops))
    if is_foreign and named and not (named.from_device and kernel and not kernel.from_device):
        named = None  # whatever it is called, it is not the op that safeops guards
    known = named.safeops_name if named else None
    ops = (cause.ops if cause else ()) or (fault.ops if fault else ()) or ([known] if known else [])
    quote = _quote(fault, assertion, hits[0])
    values = numbers.read(quote) if quote and kind in ("input", "refused") else None

    verdict = verdicts.verdict(fault, named, kernel, circumstances)
    advice = steps.steps(fault, ops, circumstances, matched)
    if cause:
        verdict, advice = cause.verdict, list(cause.steps)
    elif fault and values and values.is_garbage and kind == "input":
        seen[0] = replace(fault, meaning="an index is far outside its tensor.")
        verdict, advice = verdicts.GARBAGE, list(steps.for_garbage(circumstances))
    elif fault and kernel and is_foreign and not named and not fault.steps:
        advice = list(steps.for_a_foreign_kernel(kernel, fault, circumstances))
    if access and kind == "access":
        verdict = " ".join(filter(None, [verdict, access.verdict]))
        advice = [access.step] if access.step else advice
    advice = steps.fitted(advice, circumstances)
    python = _too_old(circumstances.python, advice)
    return Diagnosis(
        faults=[fault for fault in seen if fault.kind != "unknown"] or seen,
        quote=quote,
        stated=quotes.stated_cause(hits[0]),
        numbers=str(values) if values else access.numbers if access else None,
        op=(fault.subject if fault else None) or _op(named, ops, assertion or access),
        kernel=kernel if kernel and (kernel.is_foreign or not assertion) else None,
        line=(frames.stated_line(hits[0]) if kind == "refused" else None) or frames.users_line(tracebacks),
        verdict=verdict,
        patches=list(map(_patch, matched)),
        python=python,
        steps=[_from_outside(step) for step in advice] if python else advice,
    )


def _quote(fault: Symptom | None, assertion: quotes.Assertion | None, hit: Hit) -> str | None:
    if assertion:
        return str(assertion)
    if fault and (fault.kind in _QUOTED or fault.xids or (fault.device == "npu" and fault.steps)):
        return quotes.message(hit, is_cann=fault.device == "npu")
    return None


def _kernel(
    assertion: quotes.Assertion | None,
    access: sanitizer.Access | None,
    hits: Sequence[Hit],
    tracebacks: Sequence[Sequence[frames.Frame]],
) -> kernels.Kernel | None:
    """What the device names comes before what the host was running."""
    if assertion and assertion.file:
        return kernels.at(assertion.function, assertion.folder + assertion.file, assertion.line, from_device=True)
    if access and access.kernel:
        return access.kernel
    if kernel := kernels.reported(hits[0]):
        return kernel
    running = kernels.in_traceback(tracebacks[0]) if tracebacks else None
    if kernel := kernels.beside(hits[0]):
        return replace(kernel, library=kernel.library or (running.library if running and running.name else None))
    return running or kernels.in_native_stack(hits[0])


def _ranked(found: Mapping[Symptom, Hit]) -> tuple[dict[Symptom, Hit], quotes.Assertion | None]:
    """The faults from the most telling, and the log's first assert if that leads them."""
    forms = [fault for fault in found if fault in assert_forms()]
    rest = {fault: hit for fault, hit in found.items() if fault not in forms}
    assertion = None
    if forms:
        assertion = quotes.assertion(found[forms[0]])
        row = assertion.known_as or forms[0]
        rest.pop(row, None)
        rest = {replace(row, device=forms[0].device): found[forms[0]], **rest}  # vendors copy each other's asserts
    order = sorted(rest, key=lambda fault: KINDS.index(fault.kind))
    return {fault: rest[fault] for fault in order}, assertion if order and order[0].kind == "input" else None


def _cause(seen: Sequence[Symptom], hits: Sequence[Hit]) -> Cause | None:
    labels = {label for fault in seen for label in (fault.name, fault.kind)}
    near = [hit.before + hit.after for hit in hits]
    for cause in causes():
        if labels.intersection(cause.faults) and all(
            any(phrase(text).pattern.search(excerpt) for text in texts for excerpt in near) for texts in cause.clues
        ):
            return cause
    return None


def _named(fault: Symptom | None, assertion: quotes.Assertion | None, hits: Sequence[Hit]) -> blame.Op | None:
    """The op as the log spells it. A failed check outweighs the name of whichever op met the fault later."""
    named = blame.op(hits)
    if fault and (fault.ops or fault.subject):
        return named if named and named.safeops_name in fault.ops else None
    if assertion:
        own = [blame.Op(name, from_device=True) for name in assertion.names]
        candidates = [*own, *([named] if named and named.from_device else [])]
        return next((op for op in candidates if op.safeops_name), candidates[0] if candidates else None)
    return named


def _op(named: blame.Op | None, ops: Sequence[str], is_kernel: object) -> str | None:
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
