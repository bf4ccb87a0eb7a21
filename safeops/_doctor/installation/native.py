"""Which of its two kinds of checks safeops uses with this torch, and why."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from safeops._core.terminal import excerpt
from safeops._doctor.child import run_python
from safeops._doctor.installation.finding import Finding, note, warning
from safeops._doctor.installation.frameworks import TIME_LIMIT, Build

_CHECK = "checks"
_CODE = """\
import contextlib, torch, safeops
from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog
from safeops._core.runtime.state import state

with contextlib.suppress(safeops.ConfigError):
    safeops.enable()
report(reason=state.status["torch", catalog.NATIVE], failed=RECORDS.failure is not None)
"""


def check(builds: Sequence[Build]) -> Iterator[Finding]:
    if not any(build.name == "torch" and not build.failures for build in builds):
        return
    variables = {"SAFEOPS_MODE": "raise", "SAFEOPS_NATIVE": os.environ.get("SAFEOPS_NATIVE", "")}
    for record in run_python(_CODE, timeout=2 * TIME_LIMIT, variables=variables).records:
        portable = f"torch gets the portable checks, because {excerpt(str(record['reason']), 400)}"
        if record["failed"]:
            expected, fix = "the native checks, which are faster", "Repair that, then run `safeops build`."
            yield warning(_CHECK, portable, where="safeops", expected=expected, fix=fix)
        else:
            yield note(_CHECK, portable if record["reason"] else "torch gets the native checks, since they are built")
