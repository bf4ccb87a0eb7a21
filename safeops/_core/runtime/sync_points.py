"""Sync points, where the faults that have waited are read and raised."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._core.checks.rules import KINDS
from safeops._core.errors import SafeOpsError
from safeops._core.evidence import refusals
from safeops._core.runtime import iteration, nesting
from safeops._core.runtime.ledger import Ledger, LedgerGroup
from safeops._core.runtime.sites import Fault
from safeops._core.runtime.state import state

_MOST_ORPHANS = 128


def settle(ledger: Ledger) -> bool:
    """Read a ledger's checks, and leave only its first fault in it. False in a capture, where it must not sync."""
    with ledger.lock, nesting.at_level(nesting.REWRITING):
        if not all(backend.may_sync(catalog.device_type(device)) for backend, device in _devices(ledger)):
            return False
        try:
            _read(ledger)
        finally:  # until now it stays busy, so that a sync point on another thread waits for the answer
            _retire(ledger)
    return True


def _retire(ledger: Ledger) -> None:
    if not (ledger.held or ledger.owed):
        state.busy.discard(ledger)
        if any(_devices(ledger)):  # the gate announces a native record only once, when it opens it
            state.busy.add(ledger)


def _read(ledger: Ledger) -> None:
    records, inputs, confirmations = ledger.records, ledger.inputs, ledger.confirmations
    _policies = ledger.policies  # kept until its faults have been worded
    ledger.clear()
    state.replacements.clear()
    faults = [fault for record in records.values() for fault in record.faults()]
    for native in state.native_records.values():
        faults += [fault for device in native.devices(ledger) for fault in native.faults(ledger, device)]
    if any(KINDS[fault.violation.rule.kind].harmless is not None for fault in faults):
        state.tainted = True
    state.unread.discard(ledger)
    for suspected in _firsts(faults):
        fault = confirmations[suspected.order]() if suspected.order in confirmations else suspected
        error = fault and refusals.record(
            fault.site,
            fault.violation,
            fault.settings,
            inputs.get(fault.order),
            order=suspected.order,
            values=fault.values,
        )
        if error:
            hold(ledger, suspected.order, error)
    if ledger.held is None:
        ledger.undos = {}


def hold(ledger: Ledger, order: int, error: SafeOpsError) -> None:
    with ledger.lock:
        if ledger.held is None or order < ledger.held[0]:
            ledger.held = (order, error)
        ledger.unseen = ledger.unseen or error
        state.feeding_threads.add(ledger.thread)
        state.busy.add(ledger)


def first_fault(ledgers: Iterable[Ledger]) -> SafeOpsError | None:
    """Empty the ledgers, and return the first fault among them.

    Another owner's fault is left for that owner too, and for each other trainer, who may have used its result.
    """
    faults, caller = [], state.caller()
    for ledger in ledgers:
        with ledger.lock:
            if not settle(ledger):
                continue
            held, owed, owner = ledger.held, ledger.owed, ledger.owner()
            ledger.held = ledger.unseen = None
            with nesting.unguarded():
                while ledger.undos:
                    ledger.undos.popitem()[1]()
            ledger.owed = None if owner is caller or ledger.is_orphaned() else owed or held
            _retire(ledger)
        faults += [held, owed] if owner is caller else [held]
        if held and owner is not caller:
            for heir in (each for each in trainers() if each is not caller):
                _owe(ledger.group.ledger(heir), held)
    return min(filter(None, faults), key=lambda entry: entry[0], default=(0, None))[1]


def _owe(ledger: Ledger, fault: tuple[int, SafeOpsError]) -> None:
    with ledger.lock:
        ledger.owed = ledger.owed or fault
        state.busy.add(ledger)


def trainers() -> list[Any]:
    """The owners that step an optimizer, and still run."""
    found = (state.trainers.get(optimizer, type(None))() for optimizer in state.trainers)
    return [owner for owner in found if owner is not None and not owner.done()]


def step_answers_for(owner: Any) -> bool:
    """Any thread may have fed the caller's step. One that steps another optimizer answers for itself."""
    return owner is state.caller() or owner not in trainers()


def pending(*, votes: bool = False, step: bool = False) -> list[Ledger]:
    """The caller's own ledgers that hold anything: those of `skip`, or those of the other modes.

    With `step`, all that its optimizer step answers for.
    """
    busy = [ledger for ledger in list(state.busy) if ledger.group.mode.votes == votes]
    owner = state.owner() if busy else None
    own = [ledger for ledger in busy if owner is not None and ledger.owner() is owner]
    others = (ledger for ledger in busy if step and ledger not in own and _has_news(ledger))
    return own + [ledger for ledger in others if step_answers_for(ledger.owner())]


def _has_news(ledger: Ledger) -> bool:
    """False if all that it holds is a fault that waits for its owner alone."""
    with ledger.lock:
        return ledger.held is not None or ledger.owed is None or any(_devices(ledger))


def _sweep() -> None:
    """A server's requests may end with no sync point. One fault of theirs is kept for exit, and the rest are logged."""
    orphans = [ledger for ledger in list(state.busy) if ledger.is_orphaned() and not ledger.group.mode.votes]
    if len(orphans) > _MOST_ORPHANS:
        orphans.sort(key=lambda ledger: ledger.number)
        fault = first_fault(orphans[: _MOST_ORPHANS // 2])
        if fault is not None:
            hold(orphans[0], 0, fault)


def ledger_in(group: LedgerGroup, owner: Any) -> Ledger:
    if id(owner) not in group.ledgers and len(state.busy) > _MOST_ORPHANS:
        _sweep()
    state.callers[owner] = None
    return group.ledger(owner)


def _devices(ledger: Ledger) -> Iterator[tuple[Backend, str]]:
    yield from ledger.records
    for backend in state.backends:
        native = state.native_records.get(backend.name)
        yield from ((backend, device) for device in (native.devices(ledger) if native else ()))


def _firsts(faults: list[Fault]) -> list[Fault]:
    """Each device's first fault and first suspect, which is all that a record is sure to have kept."""
    firsts: dict[tuple[str, bool], Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.order):
        firsts.setdefault((fault.site.device, KINDS[fault.violation.rule.kind].warns), fault)
    return list(firsts.values())


def take(ledgers: Iterable[Ledger] = ()) -> SafeOpsError | None:
    """Empty the ledgers and the other sources, and return the first fault."""
    faults = [first_fault(ledgers), *(source() for source in state.sources)]
    return next((fault for fault in faults if fault is not None), None)


def refuse(fault: SafeOpsError | None, cause: BaseException | None = None) -> None:
    """Raise the fault, if there is one. A loop that catches it must not go on to apply the bad batch's gradients."""
    if fault is not None:
        for training in state.training.values():
            training.discard_gradients(fault)
        if cause is None:
            raise iteration.unlike_end_of_data(fault)
        raise iteration.unlike_end_of_data(fault) from cause


def check(*, step: bool = False) -> None:
    """What `skip` recorded is left for the optimizer's vote."""
    if state.adopt_launches:
        state.adopt_launches(True)
    refuse(take(pending(step=step)))
    _trust_gradients()


def _trust_gradients() -> None:
    if not pending(step=True):
        for training in state.training.values():
            training.trust_gradients()


def _prompt() -> list[Ledger]:
    """The ledgers whose faults raise at the caller's read. If it computes nothing itself, it reads others' results."""
    owner = state.owner()
    ledgers = pending() if owner is None or owner in state.callers else list(state.busy)
    return [ledger for ledger in ledgers if ledger.group.mode.is_prompt]


def _refuse_read(ledgers: list[Ledger]) -> None:
    """Another owner's fault raises at one such read, and stays for that owner's own sync point."""
    caller, found = state.caller(), None
    refuse(first_fault([ledger for ledger in ledgers if ledger.owner() is caller]))
    for ledger in ledgers:
        if ledger.owner() is not caller:
            with ledger.lock:
                settle(ledger)
                found, ledger.unseen = found or ledger.unseen, None
    refuse(found)
    if ledgers:
        _trust_gradients()


def _shows_fault(ledger: Ledger) -> bool | None:
    """Whether a fault is already known, or None if it takes a wait to tell."""
    natives = state.native_records.values()
    shown = [native.shows_fault(ledger, device) for native in natives for device in native.devices(ledger)]
    known = (ledger.held or ledger.owed) if ledger.owner() is state.caller() else ledger.unseen
    return True if known or any(shown) else None if ledger.records or None in shown else False


def before_read(*, blocking: bool = True) -> None:
    """The host is about to read a device, or to wait for it.

    A copy that does not block adds no wait either, if its checks will report by themselves.
    """
    if nesting.thread.level >= nesting.REWRITING:
        return
    if state.adopt_launches:
        state.adopt_launches(blocking)
    ledgers = _prompt() if state.busy else []
    if blocking or any(_shows_fault(ledger) is not False for ledger in ledgers):
        return _refuse_read(ledgers)
    for ledger in ledgers:
        ledger.is_on_its_way = True


def after_read() -> None:
    """Raise a fault that arrived meanwhile. Looking costs no wait."""
    if nesting.thread.level >= nesting.REWRITING:
        return
    if state.adopt_launches:
        state.adopt_launches(False)
    if state.busy:
        _refuse_read(list(filter(_shows_fault, _prompt())))


def on_their_way() -> list[Ledger]:
    """The ledgers whose results the caller's copy is bringing to the host."""
    return [ledger for ledger in (*pending(), *_prompt()) if ledger.is_on_its_way] if state.busy else []


def after_arrival(ledgers: Iterable[Ledger]) -> None:
    """Those results have reached the host, and the caller will use them. Their owner still gets the fault too."""
    after_read()
    for ledger in (each for each in ledgers if each.held or each.owed or _shows_fault(each)):
        settle(ledger)
        if held := ledger.held or ledger.owed:
            raise held[1]
