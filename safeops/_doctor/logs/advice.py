"""Judge what a log holds: what happened, whether to believe its blame, and what to try next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from safeops._core.policy.patches import Patch
from safeops._doctor.logs import blame
from safeops._doctor.logs.faults import KINDS, Cause, Symptom, cases, faults
from safeops._doctor.logs.scan import Hit, Phrase, first_hits, phrase

_RUN = "Run the job as `safeops run COMMAND`, or put `import safeops.auto` first in it."
_DOCTOR = "Run `safeops doctor` in the job's environment."
_REMEDIES = {"rewrite": "rewrites {ops}", "cpu": "runs {ops} on the CPU", "hold": "holds the last rate"}


@dataclass(frozen=True)
class Diagnosis:
    faults: Sequence[Symptom]  # the most telling first
    op: str | None
    line: blame.SourceLine | None
    verdict: str
    patches: Sequence[str]
    steps: Sequence[str]


def diagnose(blocks: Iterable[str], patches: Sequence[Patch]) -> Diagnosis | None:
    """None if the log shows no known fault and no patch's symptom."""
    wanted: dict[Symptom | Patch, Sequence[Phrase]] = {fault: fault.phrases for fault in faults()}
    wanted.update({patch: [phrase(text, any_case=True) for text in patch.symptoms] for patch in patches})
    found = first_hits(blocks, wanted)
    if not found:
        return None
    seen = sorted((key for key in found if isinstance(key, Symptom)), key=lambda fault: KINDS.index(fault.kind))
    telling = [fault for fault in seen if fault.kind != "unknown"] or seen
    matched = [key for key in found if isinstance(key, Patch)]
    hits = [found[fault] for fault in seen] + [found[patch] for patch in matched]

    fault = seen[0] if seen else None
    case = _case(seen, hits)
    named = blame.op(hits)
    known = named.safeops_name if named else None
    ops = (case.ops if case else ()) or (fault.ops if fault else ()) or ([known] if known else [])
    line = blame.line(hits, [item for key in found for item in wanted[key]])
    if case:
        verdict, steps = case.verdict, list(case.steps)
    else:
        verdict, steps = _verdict(seen, named), _steps(fault, ops, matched)
    return Diagnosis(telling, _op(named, ops), line, verdict, list(map(_patch, matched)), steps)


def _case(seen: Sequence[Symptom], hits: Sequence[Hit]) -> Cause | None:
    if not seen or seen[0].kind == "refused":
        return None
    labels = {label for fault in seen for label in (fault.name, fault.kind)}
    near = [hit.before + hit.after for hit in hits]
    for case in cases():
        if labels.intersection(case.faults) and all(
            any(phrase(text).pattern.search(excerpt) for text in texts for excerpt in near) for texts in case.clues
        ):
            return case
    return None


def _op(named: blame.Op | None, ops: Sequence[str]) -> str | None:
    ours = " or ".join(f"`{op}`" for op in ops)
    if not named:
        return ours or None
    known = named.safeops_name
    if known and list(ops) != [known]:
        return f"{named.name} (`{known}`), which safeops guards here as {ours}"
    if ops:
        return f"{named.name}, which safeops calls {ours}"
    return f"{named.name}, which safeops does not guard"


def _patch(patch: Patch) -> str:
    remedy = _REMEDIES[patch.remedy].format(ops=", ".join(patch.ops))
    limits = f", if {' and '.join(patch.requires)}" if patch.requires else ""
    return (
        f"{patch.name}: {patch.summary.rstrip('.')}. With safeops on, it {remedy} for {patch.framework} on "
        f"{' and '.join(patch.devices)}{limits}. {' '.join(patch.sources)}"
    )


def _verdict(seen: Sequence[Symptom], named: blame.Op | None) -> str:
    if not seen:
        return "The log has a patch's symptom, but no error code that safeops knows."
    fault = seen[0]
    if fault.kind == "refused":
        return "Trust the message in the log: safeops made the check at the call itself."
    if fault.kind == "input":
        late = " Do not trust the line: the device reports late, to whichever call waits for it next."
        return "Trust the op: its own kernel refused the input." + (late if any(f.device for f in seen) else "")
    if fault.kind == "installation":
        return "Do not blame the code: this is a fault of the installation, met by the first call that needed it."
    if fault.kind == "resource":
        return "The line is only where the resource ran out."
    if fault.kind == "crash":
        return "A crash says little of its cause. At start-up, suspect a library; later, an index out of bounds."
    if named and named.from_device:
        return (
            "Trust the op: the device named it. Do not trust the line: the device reports late, so the call "
            "at fault may be an earlier one. The log cannot tell bad input from a bad kernel."
        )
    return (
        "Trust neither an op nor a line in this log: the device reports late, to whichever call waits for it "
        "next, and every call after that fails too."
    )


def _steps(fault: Symptom | None, ops: Sequence[str], patches: Sequence[Patch]) -> list[str]:
    applies = f" That applies {' and '.join(patch.name for patch in patches)}." if patches else ""
    if fault is None:
        return [_RUN + applies, "`safeops list` shows whether a patch is active, and if not, why."]
    if fault.steps:
        return [*fault.steps, *([_RUN + applies] if patches else [])]
    checks = " A bad index or label is then refused at its own line, with its value."
    run = _RUN + applies + checks
    if fault.kind == "input":
        return [run]
    if fault.kind == "installation":
        return [_DOCTOR]
    if fault.kind == "crash":
        return [f"{_DOCTOR} It finds truncated and mismatched libraries.", run]
    device = f" --device {fault.device}" if fault.device else ""
    return [
        run,
        *([f"If the input is valid and it still fails, set SAFEOPS_FALLBACK={','.join(ops)}."] if ops else []),
        "If it still fails, set SAFEOPS_MODE=debug, which finds the call at fault.",
        f"Run `safeops doctor` to check the installation, and `safeops probe{device}` to test the kernels.",
    ]
