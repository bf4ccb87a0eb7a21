"""Which process of the job this is."""

from __future__ import annotations

import os
import time
from typing import Any

from safeops._core.runtime.state import state

# The innermost launcher first: torchrun under Slurm sets both, and Slurm then counts nodes.
_RANK_VARIABLES = (
    "RANK",
    "RANK_ID",  # MindSpore on Ascend
    "MS_NODE_ID",  # msrun
    "PADDLE_TRAINER_ID",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)


def rank() -> int:
    """What a backend set, else what the launcher says. Read late, since scripts set `RANK` themselves."""
    if state.rank is not None:
        return state.rank
    texts = (os.environ.get(variable, "").strip() for variable in _RANK_VARIABLES)
    return next((int(text) for text in texts if text.isdecimal()), 0)


def stamp() -> dict[str, Any]:
    """Who is writing and when, as reports and dumps store it."""
    import socket

    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return {
        "time": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{milliseconds:03}Z",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "rank": rank(),
        "step": state.step,
    }
