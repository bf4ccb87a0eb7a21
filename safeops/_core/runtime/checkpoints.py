"""Checkpoints, where the faults that have waited are read and raised."""

from __future__ import annotations

from collections.abc import Iterator

from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._core.checks.rules import KINDS
from safeops._core.errors import SafeOpsError
from safeops._core.evidence import refusals
from safeops._core.runtime import nesting
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.sites import Fault
from safeops._core.runtime.state import innermost, state


def first_fault(ledger: Ledger) -> SafeOpsError | None:
    """Empty the ledger and return its first fault. It syncs only if checks wait, and never in a capture."""
    if ledger not in state.busy:
        return None
    with ledger.lock, nesting.at_level(nesting.CHECKED):
        if not all(backend.may_sync(catalog.device_type(device)) for backend, device in _devices(ledger)):
            return None
        held, records, inputs = ledger.held, ledger.records, ledger.inputs
        ledger.clear()
        state.busy.discard(ledger)
        state.stand_ins.clear()
        faults = [fault for record in records.values() for fault in record.faults()]
        for keeper in state.keepers.values():
            faults += [fault for device in keeper.devices(ledger) for fault in keeper.faults(ledger, device)]
        state.tainted |= any(not KINDS[fault.violation.rule.kind].warns for fault in faults)
        state.unread.discard(ledger)
    errors = [held] if held else []
    for fault in _firsts(faults):
        error = refusals.record(fault.site, fault.violation, fault.settings, inputs.get(fault.order))
        if error is not None:
            errors.append((fault.order, error))
    return min(errors, key=lambda entry: entry[0])[1] if errors else None


def _devices(ledger: Ledger) -> Iterator[tuple[Backend, str]]:
    yield from ledger.records
    for backend in state.backends:
        keeper = state.keepers.get(backend.name)
        yield from ((backend, device) for device in (keeper.devices(ledger) if keeper else ()))


def _firsts(faults: list[Fault]) -> list[Fault]:
    """Each device's first fault and first suspect, which is all that a record is sure to have kept."""
    firsts: dict[tuple[str, bool], Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.order):
        firsts.setdefault((fault.site.device, KINDS[fault.violation.rule.kind].warns), fault)
    return list(firsts.values())


def take(*ledgers: Ledger) -> SafeOpsError | None:
    """Empty the ledgers and the other sources, and return the first fault."""
    faults = [*map(first_fault, ledgers), *(source() for source in state.sources)]
    return next((fault for fault in faults if fault is not None), None)


def refuse(fault: SafeOpsError | None, cause: BaseException | None = None) -> None:
    """Raise the fault, if there is one. A loop that catches it must not go on to apply the bad batch's gradients."""
    if fault is not None:
        for training in state.training.values():
            training.discard_gradients()
        if cause is None:
            raise fault
        raise fault from cause


def check() -> None:
    """What `skip` recorded is left for the optimizer's vote."""
    scope = innermost.get()
    refuse(take(state.deferred, *([scope.ledger] if scope else [])))
