"""What happens when training, or a reader, goes past the end of a learning-rate schedule."""

from __future__ import annotations

from safeops._core.errors import ScheduleError
from safeops._core.evidence import events
from safeops._core.policy.policy import Remedy
from safeops._core.runtime import location
from safeops._core.runtime.state import Scope, state

OP = "schedule"


def is_guarded() -> bool:
    """A schedule lives on the host and outlives scopes, so neither the device nor the thread matters."""
    scope = state.current()
    return scope is not None and not scope.policy.disables([OP])


def hold(framework: str, device: str, scope: Scope | None = None) -> Remedy | None:
    """Who asked to train on at the last planned rate, if anyone did. `scope` is the step's, if that has ended."""
    scope = scope or state.current()
    if scope is None:
        return None
    if scope.policy.settings.schedule == "hold":
        return Remedy("hold", "the schedule setting", "SAFEOPS_SCHEDULE=raise")
    return scope.policy.remedy(framework, [OP], device) if scope.policy.settings.schedule is None else None


def past_end(name: str, step: int, length: int, remedy: Remedy | None) -> ScheduleError | None:
    """Record that training reached `step`. Returns the error to raise, or None if the last rate is held."""
    line = location.locate().user
    text = f"{name}: step {step} is past the end of a schedule of {length} steps"
    if remedy is not None:
        message = f"{text}; its last planned rate is held, because of {remedy.cause} (at {line})"
        events.record("hold", OP, line, lambda: message, setting=remedy.undo, asked=True)
        return None
    error = ScheduleError(
        f"{text}\n  at {line}\n"
        "  Plan the schedule for the whole run, or set SAFEOPS_SCHEDULE=hold to train on at its last rate.",
        step=step,
        length=length,
    )
    events.record("fault", OP, line, error.__str__, setting="SAFEOPS_SCHEDULE=hold")
    return error


def _warn(kind: str, text: str, advice: str) -> None:
    line = location.locate().user
    events.record(kind, OP, line, lambda: f"{text} (at {line}). {advice}", setting=f"SAFEOPS_DISABLE={OP}")


def read_outside(name: str, step: int, length: int) -> None:
    """A reader such as a logger asked for a step that the table lacks, and gets the nearest one's rate."""
    nearest = min(max(step, 0), length - 1)
    text = f"{name}: step {step} was read from a schedule of {length} steps, so the rate of step {nearest} is given"
    _warn("hold", text, "Steps count from 0, and the counter is one ahead once a step is done.")


def warn_if_short(name: str, start: int, steps: int, length: int) -> None:
    if start + steps > length:
        text = f"{name}: this run takes {steps} steps from step {start}, but the schedule has only {length}"
        _warn("suspect", text, "Past its end training raises, or keeps the last rate with SAFEOPS_SCHEDULE=hold.")


def stalled(name: str, step: int, steps: int) -> None:
    text = f"{name}: global_step has stayed at {step} for {steps} steps, so the schedule is stuck at one rate"
    _warn("suspect", text, "Unless those steps were left out on purpose, the optimizer must add 1 to it itself.")


def one_cycle_step(framework: str, device: str, step: int, length: int) -> int:
    """The step whose rate a one-cycle schedule should give.

    Its last planned rate is that of `length - 1`. A complete run also computes step `length`, which the
    frameworks accept although its rate rebounds; only the step after that is an error.
    """
    if step < length or not is_guarded():
        return step
    remedy = hold(framework, device)
    error = past_end("OneCycleLR", step, length, remedy) if step > length else None
    if error is not None:
        raise error
    return step if remedy is None else length - 1
