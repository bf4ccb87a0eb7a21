"""Each op, described once for all frameworks: its checks, its hint, how its results compare, and its samples.

Importing this fills `catalog.OPS`. `_core/checks/descriptions.py` says what a description holds.
"""

from safeops._ops import indexing, lookups, losses, program, sampling, segments, sparse, vision

__all__ = ["indexing", "lookups", "losses", "program", "sampling", "segments", "sparse", "vision"]
