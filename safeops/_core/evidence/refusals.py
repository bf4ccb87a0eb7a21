"""Record a violation: its event, and its dump."""

from __future__ import annotations

from typing import Any

from safeops._core.checks import messages
from safeops._core.checks.messages import Site
from safeops._core.checks.rules import KINDS
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence import dumps, events
from safeops._core.evidence.arguments import Argument, Inputs
from safeops._core.evidence.causes import Refusal
from safeops._core.runtime import nesting
from safeops._core.runtime.state import Rehearsal, state
from safeops._core.settings import Settings

VIOLATION_ATTRIBUTE = "_violation"  # of an error that a scan will catch


def record(
    site: Site,
    violation: Violation,
    settings: Settings | None = None,
    inputs: Inputs | None = None,
    *,
    order: int | None = None,
    values: Any = None,
    only_warn: bool = False,
) -> BadInputError | None:
    """Returns the error to raise, or None if the input is only suspect. No settings stand for those in force."""
    error, suspect = messages.describe(site, violation), KINDS[violation.rule.kind].warns
    folder, batch = None if suspect or state.rehearsal else dump_folder(settings), list[Argument]()
    order = next(state.clock) if order is None else order
    with nesting.unguarded():
        for explain in () if suspect or state.rehearsal is Rehearsal.SILENT else state.explainers:
            explain(Refusal(error, site, violation, order, values, batch if folder else None))
    if state.rehearsal:
        vars(error)[VIOLATION_ATTRIBUTE] = violation
        return None if suspect else error
    suspect |= only_warn
    inputs = (inputs or Inputs())._replace(batch=batch)
    dump = folder and dumps.save(folder, site, violation, error, inputs)
    if dump:
        add_line(error, f"The inputs are saved for `safeops replay` in {dump}")
    kind, setting = ("suspect", f"SAFEOPS_DISABLE={site.op}") if suspect else ("fault", "SAFEOPS_MODE")
    setting = "SAFEOPS_GRADIENTS=finite" if only_warn else setting
    line = site.location.user
    events.record(kind, site.op, line, error.__str__, setting=setting, error=error, dump=dump, settings=settings)
    return None if suspect else error


def dump_folder(settings: Settings | None) -> str | None:
    sources = [settings] if settings else state.settings_in_force()
    return next((source.dump for source in sources if source.dump), None)
