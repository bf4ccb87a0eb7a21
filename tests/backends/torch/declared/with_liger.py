"""A program for test_libraries.py. Triton's interpreter must be chosen before Triton is imported."""

import warnings

import pytest
import torch
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.functional import liger_cross_entropy

import safeops

MEMORY = torch.arange(24.0).reshape(6, 4) / 24


def embedding(weight, ids):
    layer = LigerEmbedding(5, 4)
    layer.weight = weight
    return layer(ids.abs() % 100).sum()


CALLS = [
    ("liger_cross_entropy", lambda weight, labels: LigerCrossEntropyLoss()(MEMORY[:3] @ weight.T, labels)),
    ("liger_cross_entropy", lambda weight, labels: liger_cross_entropy(MEMORY[:3] @ weight.T, labels)),
    (
        "liger_fused_linear_cross_entropy",
        lambda weight, labels: LigerFusedLinearCrossEntropyLoss()(weight, weight[:3] * 2, labels),
    ),
    ("liger_embedding", embedding),
]


def train(call, *labels):
    weight = torch.nn.Parameter(MEMORY[:5].clone())
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for label in labels:
        optimizer.zero_grad()
        call(weight, torch.tensor([1, label, -100])).backward()
        optimizer.step()
    return weight.tolist()


expected = [train(call, 2, 4) for _, call in CALLS]
assert embedding(torch.nn.Parameter(MEMORY[:5]), torch.tensor([5])) == MEMORY[5].sum()  # from beyond the table
with pytest.raises(AssertionError, match="out of bounds"):  # it names no position
    train(CALLS[0][1], 5)

warnings.simplefilter("ignore", safeops.SafeOpsWarning)
for (name, call), weights in zip(CALLS, expected):
    safeops.enable()
    assert train(call, 2, 4) == weights
    with pytest.raises(safeops.BadIndexError, match=rf"^{name}: \w+ 5 at \w+\[1\] is outside \[0, 5\)"):
        train(call, 5)
    safeops.enable(mode="skip")
    assert train(call, 2, 5, 4) == weights

safeops.enable()
LigerCrossEntropyLoss(ignore_index=7)(torch.ones(2, 5), torch.tensor([7, 0]))
for name in ("liger", "liger_cross_entropy"):
    safeops.enable(disable=name)
    with pytest.raises(AssertionError, match="out of bounds"):
        train(CALLS[0][1], 5)
print("done")
