"""A rewrite is built from a device's other kernels, which may be unsound too. So it is tried before it is trusted."""

from __future__ import annotations

from safeops._core.backend import Backend
from safeops._core.checks.guards import Trial
from safeops._core.errors import is_out_of_memory
from safeops._core.evidence import console
from safeops._core.runtime.state import state


def verdict(backend: Backend, op: str, device: str, trial: Trial) -> bool | None:
    """Whether the rewrite passes, from its first trial. None if there has been none, and cannot be now."""
    key = (Trial, backend.name, op, trial.subject)
    passed: bool | None = state.plans.get(key)
    if passed is None and backend.may_sync(device):
        problem = _problem(backend, device, trial)
        passed = state.plans[key] = problem is None
        if problem is not None:
            console.notice(
                key, f"safeops: {op} runs on the host, because its rewrite failed a trial {trial.subject}: {problem}."
            )
    elif passed is None:
        console.notice(
            (*key, None),
            f"safeops: {op} keeps the device's own kernel in this captured graph, because its rewrite has had no "
            f"trial {trial.subject}. Run one step before the capture.",
        )
    return passed


def _problem(backend: Backend, device: str, trial: Trial) -> str | None:
    try:
        return trial.run()
    except Exception as error:
        if is_out_of_memory(error):  # which says nothing of the kernels
            raise
        backend.synchronize(device)  # raises if the device has faulted, and the host is then out of reach too
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"it raised {type(error).__name__}: {first_line}"
