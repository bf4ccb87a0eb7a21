"""Guards for table lookups and one-hot encoding."""

from __future__ import annotations

from safeops._core.checks.declarations import Check, Checks, Size, along, elements, number
from safeops._core.checks.guards import Guard


def _bags(parameters: str, rows: Size, backward: bool = False) -> Guard:
    ids, starts = Check("id", "input", rows, rows="offsets"), Check("offset", "offsets", elements("input"))
    return Guard("embedding_bag", Checks(parameters, ids, starts), backward=backward)


_LOOKUP = Checks("weight input", Check("id", "input", along("weight")))

GUARDS = {
    "embedding": Guard("embedding", _LOOKUP, cpu_checks=True),
    "embedding_renorm_": Guard("embedding", _LOOKUP),
    "embedding_dense_backward embedding_sparse_backward": Guard(
        "embedding", Checks("grad input rows", Check("id", "input", number("rows"))), backward=True
    ),
    "_embedding_bag _embedding_bag_forward_only": _bags("weight input offsets", along("weight")),
    "_embedding_bag_backward": _bags("grad input offsets bags sizes maxima rows", number("rows"), backward=True),
    "_embedding_bag_per_sample_weights_backward": _bags("grad weight input offsets", along("weight"), backward=True),
    "one_hot": Guard(
        "one_hot", Checks("input classes", Check("label", "input", number("classes")), classes=-1), cpu_checks=True
    ),
}
