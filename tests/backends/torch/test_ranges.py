"""CUDA's and MPS's own rules. Neither is needed: a plan is made for the device, and its checks read host tensors."""

import pytest
import torch

import safeops
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.bindings import embedding
from safeops._core.checks.declarations import Checks
from safeops._core.policy.policy import Policy
from safeops._core.runtime import pipeline
from safeops._core.settings import Settings, parse_options
from safeops.testing._torch.host_call import Overload


def broken(op, device, *args, **options):
    """The kinds of rule that these arguments break."""
    (guard,) = (guard for names, guard in embedding.GUARDS.items() if op in names.split())
    plan = pipeline.plan_for(Policy(Settings(**parse_options(options))), BACKEND, guard, (device,))
    assert isinstance(plan.guard.checks, Checks)
    return [bound.rule.kind for bound in BACKEND.suspects(plan.guard.bounds(BACKEND, args, {}))]


WEIGHT, IDS = torch.ones(3, 2), torch.tensor([0, 1, 2, 0])


def test_cudas_first_bag_may_start_anywhere_but_the_hosts_may_not():
    late = torch.tensor([1, 2])
    with pytest.raises(RuntimeError, match=r"offsets\[0\]"):
        torch.embedding_bag(WEIGHT, IDS, late)
    assert broken("_embedding_bag", "cuda", WEIGHT, IDS, late) == []
    assert broken("_embedding_bag_backward", "cuda", None, IDS, late, None, None, None, 3) == []
    assert broken("_embedding_bag", "cpu", WEIGHT, IDS, late) == ["first_offset"]
    assert broken("_embedding_bag", "cuda", WEIGHT, IDS, late, fallback="embedding_bag") == ["first_offset"]


def test_cudas_other_rules_of_offsets_still_hold():
    assert broken("_embedding_bag", "cuda", WEIGHT, IDS, torch.tensor([1, 3, 2])) == ["offset_step"]
    assert broken("_embedding_bag", "cuda", WEIGHT, IDS, torch.tensor([1, 5])) == ["offset"]


def test_cuda_rescales_rows_from_the_end_but_does_not_look_them_up():
    wraps = torch.__version__ >= "2.14"
    assert broken("embedding_renorm_", "cuda", WEIGHT, torch.tensor([-3])) == ([] if wraps else ["id"])
    assert broken("embedding_renorm_", "cuda", WEIGHT, torch.tensor([-4])) == ["id"]
    assert broken("embedding", "cuda", WEIGHT, torch.tensor([-1])) == ["id"]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS does not support min/max ops with int64 input"),
        TypeError("Operation 'clamp_out_mps()' does not support input type 'int64' in MPS backend."),
    ],
)
def test_a_device_without_int64_kernels_is_checked_on_the_host(simulate, monkeypatch, error):
    def call(op, named, own=Overload.call):
        if op.kernel.startswith(("aten::clamp", "aten::min", "aten::max", "aten::aminmax")):
            raise error
        return own(op, named)

    table, index = torch.ones(3, device="npu"), torch.zeros(100_000, dtype=torch.long, device="npu")
    monkeypatch.setattr(Overload, "call", call)
    with pytest.raises(type(error), match="int64"):
        index.clamp(0, 2)
    safeops.enable()
    assert table.gather(0, index).sum().item() == len(index)
    with pytest.raises(safeops.BadIndexError):
        table.gather(0, index + 3)
