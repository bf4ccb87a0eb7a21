"""Unusual calls that stock torch runs, each beside the neighbour that must still be refused."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.backends.torch.reach import WRAPS
from tests.process import output_of, run_script

IDS, OFFSETS = torch.tensor([1, 2, 3, -1]), torch.tensor([0, 1, 3])


def bags(weight, ids=IDS, **options):
    return F.embedding_bag(ids, weight, OFFSETS, **{"mode": "sum", **options}, include_last_offset=True)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("options", [{}, {"mode": "mean"}, {"per_sample_weights": torch.arange(4.0)}])
def test_the_cpu_never_reads_the_ids_after_the_last_offset(options, mode):
    weight = torch.nn.Parameter(torch.arange(10.0).view(5, 2))
    with torch.no_grad():
        expected = bags(weight, **options)
        with safeops.guard(mode=mode):
            assert torch.equal(bags(weight, **options), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda weight: bags(weight, torch.tensor([1, 2, -1, 0])),
        lambda weight: bags(weight, mode="max"),
        lambda weight: bags(weight, padding_idx=0),
        lambda weight: bags(weight.double()),
        lambda weight: bags(weight.t().contiguous().t()),
        lambda weight: bags(weight.requires_grad_()),
    ],
    ids=["in a bag", "max", "padding_idx", "float64", "strided", "with a gradient"],
)
def test_a_padded_tail_is_refused_where_a_kernel_reads_it(call):
    with safeops.guard(), pytest.raises(safeops.BadIndexError, match="id -1"):
        call(torch.ones(5, 2))


@pytest.mark.skipif(WRAPS, reason="this torch takes no kernels in its dispatcher")
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_nan_grid_is_refused_only_when_its_gradient_runs_even_after_the_scope(mode):
    image = torch.ones(1, 1, 3, 3, requires_grad=True)
    with safeops.guard(mode=mode):
        result = F.grid_sample(image, torch.full((1, 1, 1, 2), torch.nan), padding_mode="border", align_corners=True)
    assert safeops.events() == []
    with pytest.raises(safeops.BadValueError, match=r"value NaN at grid\[0, 0, 0, 0\]"):
        result.sum().backward()
        safeops.check()


LATE_KERNELS = """
import safeops.auto, torch, torch.nn.functional as F

labels, libraries = torch.tensor([1]), []
F.one_hot(labels, 3), labels.take(labels - 1)
for answer, (op, key) in enumerate([("one_hot", "CPU"), ("one_hot", "AutogradCPU"), ("take", "CPU")]):
    libraries.append(torch.library.Library("aten", "IMPL"))
    libraries[-1].impl(op, lambda *_, answer=answer: torch.tensor(answer), key)
    print((F.one_hot(labels, 3) if op == "one_hot" else labels.take(labels - 1)).tolist())
"""


@pytest.mark.skipif(WRAPS, reason="this torch takes no kernels in its dispatcher")
def test_a_kernel_that_is_registered_after_the_first_call_runs(tmp_path):
    assert output_of(run_script(tmp_path, LATE_KERNELS)).split() == ["0", "1", "2"]
