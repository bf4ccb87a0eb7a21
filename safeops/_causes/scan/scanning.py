"""One scan, from its first batch to its summary."""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any, Callable

from tqdm.auto import tqdm

from safeops._causes.rows.datasets import Sample
from safeops._causes.scan.failures import Failure
from safeops._causes.scan.narrowing import Narrowing
from safeops._causes.scan.scanners import Scanner
from safeops._causes.scan.sources import RowSource, in_batches
from safeops._causes.scan.trials import OP, Trials
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence import console, digest, events, report
from safeops._core.runtime import scopes

_LONGEST_RUN = 5  # batches in a row that fail through no row's doing


class Scan:
    def __init__(self, scanner: Scanner, source: RowSource, path: str | None) -> None:
        self._scanner, self._source, self._path = scanner, source, path
        self._bad: dict[Any, BadInputError] = {}
        self._blameless: list[BadInputError] = []  # the first of those batches' errors
        self._rows = self._blameless_batches = 0

    def run(self, step: Callable[[Any], Any], backward: bool) -> dict[Any, BadInputError]:
        scanner, source = self._scanner, self._source
        if scanner.rank() == 0:
            self._write({"kind": report.SCAN_BEGAN, "op": OP, "message": "a scan began"})
        lengths = scanner.gather(source.length)  # and no rank writes to the report before that line
        with contextlib.ExitStack() as stack:
            stack.enter_context(scanner.random_streams_kept())
            stack.enter_context(scopes.leaving_no_remedies())
            stack.callback(source.close)
            models = stack.enter_context(contextlib.closing(scanner.save_models()))
            stack.callback(models.restore)
            try:
                fatal = self._read_all(Trials(scanner.backend, models, step, backward))
            except KeyboardInterrupt:
                self._summarize("was interrupted after")
                raise
        shares = scanner.gather((source.is_share, self._bad, self._rows, fatal))
        if len(set(lengths)) == 1 and any(is_share for is_share, *_ in shares):
            self._bad = {key: error for _, bad, _, _ in shares for key, error in bad.items()}
            self._rows = sum(rows for _, _, rows, _ in shares)
        fatal = fatal or next(filter(None, (share[3] for share in shares)), None)
        self._summarize("stopped after" if fatal else "read")
        if fatal is not None:
            raise fatal
        return {key: self._bad[key] for key in digest.in_order(self._bad)}

    def _read_all(self, trials: Trials) -> BadInputError | None:
        """Returns the error that ends the scan early, if one does."""
        source, clean, run, size = self._source, list[Any](), 0, 1
        is_seen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        is_hidden = not is_seen or self._scanner.rank() != 0
        with tqdm(total=source.total, desc="safeops scan", unit=" rows", disable=is_hidden) as progress:
            for rows, batch in source.batches():
                failure = trials.run(batch)
                del batch
                if failure is None:
                    clean, run = rows, 0
                else:
                    run = 0 if self._narrow(Narrowing(source, trials, clean), rows, failure) else run + 1
                    progress.set_postfix(bad=len(self._bad), refresh=False)
                self._rows, size = self._rows + len(rows), max(size, len(rows))
                progress.update(len(rows))
                if run == _LONGEST_RUN:
                    break
        if run == _LONGEST_RUN or (run and run == self._blameless_batches and not (clean or self._bad)):
            add_line(
                self._blameless[-1], f"The scan stopped, since this holds for {digest.counted(run, 'batch')} in a row."
            )
            return self._blameless[-1]
        for rows in in_batches(source.easily_missed(), size):
            if failure := trials.run(source.load(rows)):
                self._note_annotated(failure)
        return None

    def _note_annotated(self, failure: Failure) -> bool:
        """Whether the dataset's annotations show who is to blame."""
        holders = self._source.annotated(failure.violation) if failure.violation else []
        for sample in holders:
            self._note(sample, copy.copy(failure.error))
        return bool(holders)

    def _narrow(self, narrowing: Narrowing, rows: list[Any], failure: Failure) -> bool:
        """Whether some row is to blame."""
        if self._note_annotated(failure):
            return True
        verdict = narrowing.verdict(rows, failure)
        for row, (error, _) in verdict.bad:
            self._note(self._source.sample(row), error)
        if verdict.blameless:
            add_line(failure.error, f"This is no row's doing. A batch of {len(rows)} fails, and {verdict.blameless}.")
            self._blameless[1:] = [failure.error]
            self._blameless_batches += 1
            self._write({"kind": "fault", **_fields(failure.error)})
        return not verdict.blameless

    def _note(self, sample: Sample, error: BadInputError) -> None:
        if sample.key not in self._bad:  # a sampler may give a row twice
            error.samples = (sample.key,)
            add_line(error, f"from {sample}")
            self._bad[sample.key] = error
            self._write({"kind": "fault", **_fields(error)})

    def _write(self, fields: dict[str, Any]) -> None:
        if self._path is not None:
            report.write(self._path, {**fields, report.LENGTH: self._source.length})

    def _summarize(self, verb: str) -> None:
        if self._scanner.rank() != 0:
            return
        lines = [f"safeops scan {verb} {digest.counted(self._rows, 'row')}, and found {len(self._bad) or 'none'} bad."]
        lines += digest.by_cause((key, str(error)) for key, error in self._bad.items())
        if self._blameless:
            lines.append(
                f"{digest.counted(self._blameless_batches, 'batch')} failed through no row's doing, first with:"
            )
            lines.append(f"  {self._blameless[0]}")
        console.say("\n".join(lines))


def _fields(error: BadInputError) -> dict[str, Any]:
    return {"op": error.op, "where": error.where, "count": 1, "message": str(error), **events.details(error)}
