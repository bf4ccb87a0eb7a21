"""Gather what a log says of its most telling fault, before any of it is judged."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from safeops._core.policy.patches import Patch
from safeops._doctor.logs import blame, frames, job, kernels, numbers, quotes, sanitizer
from safeops._doctor.logs.faults import KINDS, Cause, Symptom, assert_forms, causes, faults
from safeops._doctor.logs.scan import Hit, Phrase, first_hits, phrase

# With these the cause is known, so whatever else the log holds is only their consequence.
_CONCLUSIVE = ("hardware", "refused", "stated")
# The words of these say more than the table can.
_QUOTED = ("refused", "input", "stated", "access", "call", "unknown")
_TRACEBACK = "the log's first traceback"


@dataclass(frozen=True)
class Findings:
    faults: Sequence[Symptom]  # the most telling first
    patches: Sequence[Patch]  # whose symptoms the log has
    cause: Cause | None
    quote: str | None
    stated: str | None  # the cause, in the vendor's words
    values: numbers.Numbers | None
    access: sanitizer.Access | None
    op: blame.Op | None
    kernel: kernels.Kernel | None
    is_assert: bool
    line: frames.Frame | None
    job: job.Circumstances


def gather(blocks: Iterable[str], patches: Sequence[Patch]) -> Findings | frames.Frame | None:
    """For a log with no known fault and no patch's symptom, only the user's line in its traceback, if it has one."""
    wanted: dict[Symptom | Patch | str, Sequence[Phrase]] = {fault: fault.phrases for fault in faults()}
    wanted.update({patch: [phrase(text, any_case=True) for text in patch.symptoms] for patch in patches})
    wanted.update({**job.SIGNS, _TRACEBACK: [phrase("Traceback (most recent call last)")]}.items())
    found = first_hits(blocks, wanted)
    first_traceback = [found[_TRACEBACK]] if _TRACEBACK in found else []
    phrases = [item for key in found if not isinstance(key, str) for item in wanted[key]]
    if not phrases:
        return frames.users_line(frames.tracebacks(first_traceback, []))

    located, assertion = _ranked({key: hit for key, hit in found.items() if isinstance(key, Symptom)})
    seen = list(located)
    fault = seen[0] if seen else None
    kind = fault.kind if fault else None
    matched = [key for key in found if isinstance(key, Patch) and kind not in _CONCLUSIVE]
    hits = [*located.values(), *(found[patch] for patch in matched)]
    # A flood of asserts can put the traceback out of every fault's reach.
    around = [*hits, *(hit for hit in first_traceback if hit.position > hits[0].position)]
    tracebacks = frames.tracebacks(around, phrases)
    access = next((sanitizer.read(hit) for key, hit in located.items() if key.kind == "access"), None)
    has_kernel = kind not in ("refused", "hardware") and not (fault and fault.subject)
    quote = _quote(fault, assertion, hits[0])
    return Findings(
        faults=seen,
        patches=matched,
        cause=_cause(seen[:1] if kind in _CONCLUSIVE else seen, hits),
        quote=quote,
        stated=quotes.stated_cause(hits[0]),
        values=numbers.read(quote) if quote and kind in ("input", "refused") else None,
        access=access,
        op=_named(fault, assertion, hits),
        kernel=_kernel(assertion, access, hits, tracebacks) if has_kernel else None,
        is_assert=assertion is not None,
        line=(frames.stated_line(hits[0]) if kind == "refused" else None) or frames.users_line(tracebacks),
        job=job.read(seen, around, found),
    )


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


def _quote(fault: Symptom | None, assertion: quotes.Assertion | None, hit: Hit) -> str | None:
    if assertion:
        return str(assertion)
    if fault and (fault.kind in _QUOTED or fault.xids or (fault.device == "npu" and fault.steps)):
        return quotes.message(hit, is_cann=fault.device == "npu")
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
