"""Steps that do little arithmetic for each lookup: a graph network and a recommender."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Case
from benchmarks.workloads.torch import dlrm as recommender
from benchmarks.workloads.torch import training
from benchmarks.workloads.torch.gpu import loader, sized, with_adamw

FEATURES, HEADS, CLASSES = 128, 4, 40


def _per_node(values: Tensor, node: Tensor, nodes: int, reduce: str) -> Tensor:
    """Reduce the values of edges by node, with an expanded index as PyTorch Geometric does."""
    index = node.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    result = values.new_zeros(nodes, *values.shape[1:])
    if reduce == "sum":
        return result.scatter_add_(0, index, values)
    return result.scatter_reduce_(0, index, values, reduce, include_self=False)


class GraphAttention(nn.Module):
    """Each node attends to its neighbours, and to itself exactly once."""

    def __init__(self, before: int, per_head: int) -> None:
        super().__init__()
        self.project = nn.Linear(before, HEADS * per_head, bias=False)
        self.attention = nn.Parameter(torch.randn(2, 1, HEADS, per_head) / per_head)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        nodes = len(features)
        loops = torch.arange(nodes, device=edges.device).expand(2, -1)
        source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        heads = self.project(features).unflatten(1, (HEADS, -1))
        as_source, as_target = (heads * self.attention).sum(-1)
        logits = F.leaky_relu(as_source.index_select(0, source) + as_target.index_select(0, target), 0.2)
        weights = (logits - _per_node(logits.detach(), target, nodes, "amax").index_select(0, target)).exp()
        weights = weights / _per_node(weights, target, nodes, "sum").index_select(0, target)
        return _per_node(heads.index_select(0, source) * weights[..., None], target, nodes, "sum")


def graph_attention(device: str) -> Iterator[Case]:
    nodes = sized(device, 20_000, 50)
    widths = (FEATURES // HEADS, FEATURES // HEADS, CLASSES)
    layers = nn.ModuleList(GraphAttention(FEATURES, width) for width in widths).to(device)
    features = torch.rand(nodes, FEATURES).to(device)
    batch = loader(device, torch.randint(nodes, (2, 10 * nodes)), torch.randint(CLASSES, (nodes,)))

    def loss() -> Tensor:
        (edges, labels), hidden = batch(), features
        for layer in layers[:-1]:
            hidden = layer(hidden, edges).flatten(1).relu()
        return F.cross_entropy(layers[-1](hidden, edges).mean(1), labels)

    yield Case("Graph attention network", with_adamw(layers, loss))


def dlrm(device: str) -> Iterator[Case]:
    (rows, samples), ids_per_bag = sized(device, (100_000, 4096), (100, 16)), 2
    with torch.device(device):
        model = recommender.Recommender(rows, 64, bottom=(256,), top=(512,), sparse=True)
        offsets = torch.arange(samples) * ids_per_bag
    batch = loader(
        device,
        torch.rand(samples, recommender.DENSE),
        torch.randint(rows, (recommender.TABLES, samples * ids_per_bag)),
        torch.rand(samples, 1).round(),
    )

    def loss() -> Tensor:
        dense, ids, clicks = batch()
        return F.binary_cross_entropy(model(dense, ids.unbind(), offsets), clicks)

    yield Case(f"DLRM, {recommender.TABLES} tables", training(torch.optim.SGD(model.parameters(), lr=1e-6), loss))
