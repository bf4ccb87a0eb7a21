"""A program for test_libraries.py."""

import pytest
import torch
import torch_scatter as scatter

import safeops

SOURCE = torch.tensor([1.0, 2, 3], requires_grad=True)


def with_last(*leading):
    return lambda last: torch.tensor([*leading, last])


index, indptr = with_last(0, 0), with_last(1, 2)
CALLS = [
    *(
        (lambda last, r=r: scatter.scatter(SOURCE, index(last), dim_size=2, reduce=r), 1, 2)
        for r in ("mul", "min", "max")
    ),
    *(
        (lambda last, r=r: scatter.segment_coo(SOURCE, index(last), dim_size=2, reduce=r), 1, 2)
        for r in ("sum", "mean", "min", "max")
    ),
    *(
        (lambda last, r=r: scatter.segment_csr(SOURCE, indptr(last), reduce=r), 3, 4)
        for r in ("sum", "mean", "min", "max")
    ),
    (lambda last: scatter.scatter_max(SOURCE, index(last))[0], 5, -1),
    (lambda last: scatter.scatter_max(SOURCE, index(last), out=torch.zeros(2), dim_size=1)[0], 1, 2),
    (lambda last: scatter.segment_coo(SOURCE, index(last), out=torch.zeros(2)), 1, 2),
    (lambda last: scatter.gather_coo(SOURCE, index(last)), 2, 3),
    (lambda last: scatter.gather_csr(SOURCE, torch.tensor([0, 1, 2, last]), out=torch.zeros(4)), 4, 5),
    (lambda last: scatter.segment_csr(SOURCE[None], indptr(last)[None]), 3, None),
]


def outcome(call, value):
    result = call(value)
    return result.tolist(), torch.autograd.grad(result.sum(), SOURCE)[0].tolist()


expected = [outcome(call, good)[0] for call, good, _ in CALLS]
memory = torch.zeros(3)
scatter.scatter_max(SOURCE.detach(), index(2), out=memory[:2])
assert memory[2] == 3  # written beyond `out`
for mode in ("raise", "defer"):
    safeops.enable(mode=mode)
    assert [outcome(call, good)[0] for call, good, _ in CALLS] == expected
    for call, _, bad in CALLS[:-1]:
        with pytest.raises(safeops.BadIndexError, match=rf"^torch_scatter::\w+: \w+ {bad} at"):
            outcome(call, bad)
            safeops.check()
print("done")
