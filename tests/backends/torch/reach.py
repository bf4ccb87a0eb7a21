"""What this torch lacks, as strict expected failures: a test fails if a gap closes or a new one opens."""

import pytest
import torch

from safeops._backends.torch.intercept import mechanism
from safeops._backends.torch.intercept.legacy import named
from tests.backends.torch.calls import CALLS

WRAPS = isinstance(mechanism.chosen(), named.Wrappers)


def _accepts_any_binary_target():
    try:
        torch.nn.functional.binary_cross_entropy(torch.tensor(0.5), torch.tensor(2.0))
    except RuntimeError:
        return False
    return True


def _gap(condition, reason, raises):
    return pytest.mark.xfail(condition, reason=reason, raises=raises, strict=True)


needs_dispatcher = _gap(WRAPS, "wrappers cannot reach t[i]", IndexError)
_ABSENT = {"scatter_reduce": _gap(not hasattr(torch.Tensor, "scatter_reduce_"), "no such op", TypeError)}
_UNCHECKED = {
    **_ABSENT,
    "index": needs_dispatcher,
    "binary_cross_entropy": _gap(_accepts_any_binary_target(), "any target is valid here", pytest.fail.Exception),
}


def _each(gaps):
    forms = [pytest.param(form, marks=gaps.get(call.op, ())) for form, call in CALLS.items()]
    return pytest.mark.parametrize("form", forms)


each_form = _each(_ABSENT)
each_checked_form = _each(_UNCHECKED)
