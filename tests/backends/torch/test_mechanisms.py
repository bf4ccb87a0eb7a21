"""A torch that lacks a private hook gets the next mechanism, or loses one patch with a reason."""

import ctypes
import json
import os
import sys
import types
import warnings

import pytest
import torch

import safeops
from safeops._backends.torch import internals
from safeops._backends.torch.intercept import mechanism
from safeops._backends.torch.intercept.legacy import keyless
from tests.backends.torch.reach import WRAPS
from tests.process import output_of, run_python

ORDER = ["Kernels", "KeylessKernels", "Wrappers"]
# The best mechanism that can do without each.
HOOKS = {
    "_C._dynamo": "Kernels",
    "_C._dynamo.eval_frame.set_code_exec_strategy": "Kernels",
    "_C._should_allow_numbers_as_tensors": "Kernels",
    "_C._current_graph_task_id": "Kernels",
    "_C._current_autograd_node": "Kernels",
    "_C._is_alias_of": "Kernels",
    "_C._jit_get_schemas_for_operator": "Kernels",
    "_C.DispatchKeySet.raw_repr": "KeylessKernels",
    "_C._DispatchOperatorHandle.redispatch_boxed": "KeylessKernels",
    "_C._dispatch_keyset_full_after": "Wrappers",
    "_C._dispatch_has_kernel": "Wrappers",
    "_C._dispatch_has_kernel_for_dispatch_key": "Wrappers",
    "_C.DispatchKeySet": "Wrappers",
    "_C.DispatchKey.ADInplaceOrView": "Wrappers",
    "_C.DisableTorchFunction": "Wrappers",
    "library.Library": "Wrappers",
}
OUT_OF_REACH = {
    "native checks",
    "index",
    "scatter_reduce",
    "pack_padded_sequence",
    "sparse_coo_tensor",
    "sparse_compressed_tensor",
}


def trials(name, *hooks):
    return json.loads(output_of(run_python("-m", "tests.backends.torch.hidden_hooks", name, *hooks)))


def test_the_oldest_and_the_newest_torch_get_the_mechanism_made_for_them():
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    expected = "Wrappers" if release < (1, 13) else "KeylessKernels" if release < (2, 4) else None
    assert type(mechanism.chosen()).__name__ in ([expected] if expected else ORDER[: 1 if release >= (2, 9) else 2])


@pytest.mark.portable
def test_a_missing_hook_breaks_neither_enabling_nor_any_call():
    best = type(mechanism.chosen()).__name__
    for hook, result in trials("on_the_host", *HOOKS).items():
        assert result["mechanism"] == max(best, HOOKS[hook], key=ORDER.index), hook
        assert set(result["unguarded"]) <= set(result["skipped"]), hook
        if set(result["skipped"]) - OUT_OF_REACH:
            assert result["warned"], hook
        if hook != "_C._jit_get_schemas_for_operator":
            assert result["unguarded"] == ["index"] * (result["mechanism"] == "Wrappers"), hook


@pytest.mark.simulated
@pytest.mark.portable
def test_the_older_mechanisms_check_and_remedy_on_a_device():
    assert list(
        trials("on_the_simulated_device", "_C.DispatchKeySet.raw_repr", "_C.DispatchKey.AutogradOther").values()
    ) == [
        {"mechanism": "KeylessKernels", "unguarded": [], "at once": []},
        {"mechanism": "Wrappers", "unguarded": ["index"], "at once": ["defer", "skip"]},
    ]


def test_on_windows_the_hermetic_switch_is_looked_for_in_c10_under_its_name_there(monkeypatch):
    """Windows itself is not run: a table stands for what its loader finds."""
    switch = types.SimpleNamespace()
    exports = {"c10.dll": {"?set_state@HermeticPyObjectTLS@impl@c10@@SAX_N@Z": switch}}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "PyDLL", lambda path: types.SimpleNamespace(**exports.get(os.path.basename(path), {})))
        found = internals.hermetic_switch()
    assert found is switch


@pytest.mark.skipif(WRAPS, reason="this torch has no Python kernels")
def test_python_kernels_are_not_used_if_they_would_run_hermetically(monkeypatch):
    monkeypatch.setattr(internals, "hermetic_switch", lambda: None)
    monkeypatch.setattr(internals, "RELEASE", (2, 1))
    with pytest.raises(LookupError, match="hermetic"):
        keyless.KeylessKernels()


def test_a_factory_falls_back_by_name_or_is_skipped_with_a_reason():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", safeops.SafeOpsWarning)
        safeops.enable(fallback="aten::hann_window")
    assert torch.hann_window(2, device="cpu").tolist() == [0, 1]
    reachable = WRAPS or hasattr(torch.library, "get_kernel")
    assert ["cannot guard torch's aten::hann_window" in str(warning.message) for warning in caught] == [True] * (
        not reachable
    )
