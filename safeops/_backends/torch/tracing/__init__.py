"""Where a refused NaN or infinity came from: a weight, which costs nothing to ask, or with `trace="nan"` an op."""

from __future__ import annotations

import functools
import math

from safeops._backends.torch import internals
from safeops._backends.torch.tracing import models
from safeops._core.errors import BadValueError
from safeops._core.evidence import console
from safeops._core.evidence.causes import Explainer, Refusal
from safeops._core.policy.policy import Policy
from safeops._core.runtime.state import state


def _for_non_finite(explain: Explainer, refusal: Refusal) -> None:
    if isinstance(refusal.error, BadValueError) and not math.isfinite(refusal.violation.value):
        try:
            explain(refusal)
        except Exception as error:  # such as a device that is out of memory; the refusal itself must get through
            console.notice("nan cause", f"safeops: the cause of a NaN could not be looked into ({error!r}).")


@functools.cache
def install() -> None:
    state.explainers.append(functools.partial(_for_non_finite, models.explain))


@functools.cache
def _install_tracer() -> None:
    from safeops._backends.torch.tracing import attachment, foreign, tracer

    state.explainers.append(functools.partial(_for_non_finite, tracer.explain))
    state.on_waiting_check.append(tracer.note_check)
    attachment.install()
    foreign.install()


def prepare(policy: Policy) -> None:
    if not policy.traces:
        return
    if internals.can_trace():
        _install_tracer()
    else:
        console.notice("trace", "safeops: SAFEOPS_TRACE=nan is off, because it needs a newer torch than this one.")
