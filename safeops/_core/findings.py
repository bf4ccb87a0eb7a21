"""Turn a broken rule into the error that the user reads. This runs only on the failing path."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from safeops._core import dumps, events, hints
from safeops._core.arguments import Call
from safeops._core.errors import BadIndexError, BadInputError, BadValueError, add_line
from safeops._core.location import Location
from safeops._core.rules import KINDS, Number, Rule
from safeops._core.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Layer(NamedTuple):
    path: str | None  # None for a model's root
    type: str

    def __str__(self) -> str:
        return f"{self.path} ({self.type})" if self.path else self.type


class Site(NamedTuple):
    """The call that broke a rule."""

    op: str
    device: str
    location: Location
    layer: Layer | None = None


class Finding(NamedTuple):
    rule: Rule
    shape: tuple[int, ...]
    offset: int  # of the first offender, in row-major order
    value: Number
    offenders: int
    largest: Number | None = None  # unknown when the device only sent a summary
    consecutive: bool = False  # the offenders count up by one, as positions do

    @property
    def position(self) -> tuple[int, ...]:
        position, rest = [], self.offset
        for size in reversed(self.shape):
            rest, coordinate = divmod(rest, size)
            position.append(coordinate)
        position.reverse()
        if self.rule.kind == "offset_step":  # a step belongs to the later of its two offsets
            position[0] += 1
        return (*position, *(() if self.rule.column is None else (self.rule.column,)))


def find(rule: Rule, values: NDArray[Any]) -> Finding | None:
    import numpy as np

    flat = values.reshape(-1)
    if flat.dtype.kind != "f":
        flat = flat.astype(np.int64, copy=False)  # a narrow type cannot be compared with every bound
    with np.errstate(invalid="ignore", over="ignore"):
        offsets = np.flatnonzero(rule.offenders(flat))
    if not offsets.size:
        return None
    bad = flat[offsets]
    consecutive = bad.size > 1 and offsets[1] == offsets[0] + 1 and bad[1].item() == bad[0].item() + 1
    return Finding(rule, values.shape, int(offsets[0]), bad[0].item(), bad.size, bad.max().item(), bool(consecutive))


def _number(value: Number) -> str:
    if isinstance(value, int):
        return str(value)
    if math.isnan(value):
        return "NaN"
    short = float(f"{value:.7g}")
    # 1.0000001 must not read "1.0 is outside [0, 1]".
    return repr(value if short.is_integer() else short)


def _headline(op: str, finding: Finding) -> str:
    rule, kind = finding.rule, KINDS[finding.rule.kind]
    value = _number(finding.value)
    if "{value}" in kind.problem:
        return f"{op}: {kind.problem.format(value=value, high=rule.high)}"
    text = kind.problem.format(range=f"{kind.brackets[0]}{rule.low}, {rule.high}{kind.brackets[1]}")
    if rule.dim is not None:
        text += f" for dim {rule.dim}"
    if rule.ignore:
        text += f" and is not the ignored {' or '.join(map(str, rule.ignore))}"
    place = f"{rule.argument}{list(finding.position) or ''}"
    nouns = f"{kind.noun}s".replace("indexs", "indices")
    tally = f"{finding.offenders} of {math.prod(finding.shape)} {nouns}"
    if finding.largest is not None and finding.largest > max(finding.value, rule.high):
        tally += f", the largest {_number(finding.largest)}"
    return f"{op}: {kind.noun} {value} at {place} {text} ({tally})"


def describe(site: Site, finding: Finding) -> BadInputError:
    rule, location, layer = finding.rule, site.location, site.layer
    lines = [
        _headline(site.op, finding),
        f"at {location.user}{f', in {layer}' if layer else ''}, on {site.device}",
        f"called from {location.library}" if location.library else "",
        hints.hint(site.op, finding, layer.path if layer else None),
    ]
    is_index = KINDS[rule.kind].is_index and not math.isnan(finding.value)
    return (BadIndexError if is_index else BadValueError)(
        "\n  ".join(filter(None, lines)),
        op=site.op,
        argument=rule.argument,
        value=finding.value,
        position=finding.position,
        count=finding.offenders,
        valid=(rule.low, rule.high),
        device=site.device,
        where=str(location.user),
        module=layer.path if layer else None,
    )


def report(site: Site, finding: Finding, call: Call | None = None) -> BadInputError | None:
    """Record the event, and dump a refused call. Returns the error to raise, or None if the input is only suspect."""
    error, call = describe(site, finding), call or Call()
    suspect = KINDS[finding.rule.kind].warns
    folder = None if suspect else dump_folder(call.settings)
    dump = folder and dumps.save(folder, site, finding, str(error), call)
    if dump:
        add_line(error, f"The inputs are saved for `safeops replay` in {dump}")
    kind, setting = ("suspect", f"SAFEOPS_DISABLE={site.op}") if suspect else ("fault", "SAFEOPS_MODE")
    line = site.location.user
    events.record(kind, site.op, line, error.__str__, setting=setting, error=error, dump=dump, settings=call.settings)
    return None if suspect else error


def dump_folder(settings: Settings | None) -> str | None:
    """Where a call with these settings is dumped. None stands for the settings in force."""
    return next((source.dump for source in ([settings] if settings else events.in_force()) if source.dump), None)
