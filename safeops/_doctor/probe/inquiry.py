"""Decide which cases to run, which ops are to blame, and which remedies work.

It learns everything through `attempt`, and so can be replayed in a new process up to the case that killed the last.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Callable, NamedTuple

from safeops._core.policy import patches

if TYPE_CHECKING:
    from safeops._doctor.probe.cases import Case

Remedies = Mapping[str, str]
"""The remedy for each op. With none, safeops is off and the kernels are the framework's own."""


class Result(NamedTuple):
    status: str
    """ok, wrong, unsupported (the dtype), missing, refused (an error that the device outlived) or died."""
    detail: str = ""
    remedied: Sequence[str] = ()  # if it is ok, the ops whose remedy ran


class Defect(NamedTuple):
    op: str
    kind: str  # missing, faulting or wrong
    case: str
    detail: str
    remedy: str | None = None
    also: Sequence[str] = ()  # the ops that fail only through this one


class Verdict(NamedTuple):
    defects: list[Defect]
    sound: list[str]
    unsupported: list[str]  # the ops with no case that could run
    quirks: list[Defect]  # the CPU fails these too
    cases: int


class _Failure(NamedTuple):
    case: Case
    result: Result

    def defect(self) -> Defect:
        kind = self.result.status if self.result.status in ("missing", "wrong") else "faulting"
        return Defect(self.case.row.op, kind, str(self.case), self.result.detail)


class Inquiry:
    def __init__(
        self,
        framework: str,
        cases: Mapping[str, Sequence[Case]],
        attempt: Callable[[Case, Remedies, bool], Result],
        device: str,
    ) -> None:
        """`attempt(case, remedies, on_cpu)` runs one of the `cases`, which are listed by op."""
        self._framework, self._cases, self._attempt, self._device = framework, cases, attempt, device
        self._passed: dict[str, str] = {}  # the op of each case that the raw kernel got right
        self._quirks: dict[str, Defect] = {}

    def run(self) -> Verdict:
        suspects = {op: failure for op in self._cases if (failure := self._first_failure([op], {}))}
        culprits = self._culprits(suspects)
        remedies = dict.fromkeys(culprits, "cpu")
        defects = []
        for op, others in culprits.items():
            remedy = self._remedy(suspects[op].case, others, remedies)
            defects.append(suspects[op].defect()._replace(remedy=remedy, also=others))
            remedies[op] = remedy or "cpu"
        others = [op for op in self._cases if op not in suspects]
        sound = [op for op in others if op in self._passed.values()]
        unsupported = [op for op in others if op not in sound]
        return Verdict(defects, sound, unsupported, list(self._quirks.values()), len(self._passed))

    def _first_failure(self, ops: Iterable[str], remedies: Remedies) -> _Failure | None:
        for case in (case for op in ops for case in self._cases[op]):
            failure = _Failure(case, self._attempt(case, remedies, False))
            if failure.result.status == "ok":
                if not remedies:
                    self._passed[str(case)] = case.row.op
            elif self._is_defect(failure):
                return failure
        return None

    def _is_defect(self, failure: _Failure) -> bool:
        case, status = failure.case, failure.result.status
        if status == "unsupported":
            return False
        host = self._attempt(case, {}, True).status
        if host in ("wrong", "died"):
            # The framework's own corner cases are not a device's defect, and the host is no refuge from them.
            if self._device == "cpu" and case.variant.is_plain:
                return True
            self._quirks.setdefault(case.row.label, failure.defect())
            return False
        # Where the CPU has no kernel, the known answer still judges a result, but nothing says that one is due.
        return host == "ok" or (host != "refused" and status in ("wrong", "died"))

    def _culprits(self, suspects: Mapping[str, _Failure]) -> dict[str, list[str]]:
        """The ops that fail by themselves, each with those that pass once it is out of the way."""
        culprits: dict[str, list[str]] = {op: [] for op in suspects}
        # The likeliest to be built on others go first, because two ops' gradients often call each other.
        for op in sorted(suspects, key=lambda op: suspects[op].case.variant.backward)[::-1]:
            remedies = {other: "cpu" for other in culprits if other != op}
            cures = self._attempt(suspects[op].case, remedies, False).remedied
            if cures and not self._first_failure([op], remedies):
                culprits[cures[0]] += [op, *culprits.pop(op)]
        return culprits

    def _remedy(self, failed: Case, others: Sequence[str], remedies: Remedies) -> str | None:
        """The first remedy that gets the failed case right, and leaves no defect in its op or the `others`."""
        op = failed.row.op
        for remedy in patches.remedies_for(self._framework, op):
            trial = {**remedies, op: remedy}
            if self._attempt(failed, trial, False).status == "ok" and not self._first_failure([op, *others], trial):
                return remedy
        return None
