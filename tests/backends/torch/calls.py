"""One call for each guarded form of each op. It takes a device and the value to check, which is valid at 1."""

from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torchvision import ops


class Call(NamedTuple):
    op: str
    run: Callable
    argument: str = "index"
    position: tuple = (1,)
    valid: tuple = (0, 3)


def data(device, *shape):
    count = torch.Size(shape).numel()
    return ((torch.arange(count) + 1.0) / (count + 1)).reshape(shape).to(device).requires_grad_()


def at(device, value):
    return torch.tensor([0, value]).to(device)


def assign(device, value):
    table = data(device, 2, 3) * 1
    table[at(device, 1), at(device, value)] = data(device, 2)
    return table


def method(op, name, *rest, valid=(0, 3)):
    """`tensor.name(0, index, *rest)`, where `...` stands for a source tensor."""

    def run(device, value):
        arguments = [data(device, 2) if item is ... else item for item in rest]
        return getattr(data(device, 3) * 1, name)(0, at(device, value), *arguments)

    return Call(op, run, valid=valid)


def roi(name):
    def run(device, value):
        boxes = torch.tensor([[0, 0, 0, 2, 2], [value, 0.0, 0, 3, 3]]).to(device)
        return getattr(ops, name)(data(device, 3, 4, 5, 5), boxes, 2)

    return Call(name, run, "boxes", (1, 0))


def bags(device, ids, offsets, **options):
    return F.embedding_bag(
        ids.to(device), data(device, 3, 2), offsets if offsets is None else offsets.to(device), **options
    )


def out(device):
    return torch.empty(0).to(device)


WRAPS = (-3, 3)
CALLS = {
    "t[i, j] = v": Call("index_put", assign, "indices[1]", valid=WRAPS),
    "index_put": Call(
        "index_put", lambda d, v: data(d, 3).index_put((at(d, v),), data(d, 2), True), "indices[0]", valid=WRAPS
    ),
    "t[:, i]": Call("index", lambda d, v: data(d, 2, 3)[:, at(d, v)], "indices[1]", valid=WRAPS),
    "t[mask, i]": Call(
        "index", lambda d, v: data(d, 2, 1, 3)[at(d, 1)[:, None] >= 0, at(d, v)], "indices[1]", valid=WRAPS
    ),
    "gather": method("gather", "gather"),
    "gather, out": Call("gather", lambda d, v: torch.gather(data(d, 3).detach(), 0, at(d, v), out=out(d))),
    "gather, expanded": Call(
        "gather", lambda d, v: data(d, 3, 1).gather(0, at(d, v)[:, None].expand(2, 1)), position=(1, 0)
    ),
    "scatter": method("scatter", "scatter", ...),
    "scatter_, number": method("scatter", "scatter_", 2.0),
    "scatter_add": method("scatter_add", "scatter_add", ...),
    "scatter_add_": method("scatter_add", "scatter_add_", ...),
    "scatter_reduce": method("scatter_reduce", "scatter_reduce", ..., "amax"),
    "index_select": method("index_select", "index_select"),
    "index_add": method("index_add", "index_add", ...),
    "index_add_": method("index_add", "index_add_", ...),
    "index_copy": method("index_copy", "index_copy", ...),
    "index_copy_": method("index_copy", "index_copy_", ...),
    "index_fill": method("index_fill", "index_fill", 2.0, valid=WRAPS),
    "index_fill_": method("index_fill", "index_fill_", 2.0, valid=WRAPS),
    "take": Call("take", lambda d, v: data(d, 3).take(at(d, v)), valid=WRAPS),
    "put_": Call("put", lambda d, v: (data(d, 3) * 1).put_(at(d, v), data(d, 2)), valid=WRAPS),
    "embedding": Call("embedding", lambda d, v: F.embedding(at(d, v), data(d, 3, 2)), "input"),
    "embedding, max_norm": Call("embedding", lambda d, v: F.embedding(at(d, v), data(d, 3, 2), max_norm=0.1), "input"),
    "embedding_bag": Call(
        "embedding_bag",
        lambda d, v: bags(d, at("cpu", v), at("cpu", 1), per_sample_weights=data(d, 2), mode="sum"),
        "input",
    ),
    "embedding_bag, 2-D": Call(
        "embedding_bag", lambda d, v: bags(d, torch.tensor([[0, 1], [v, 2]]), None), "input", (1, 0)
    ),
    "embedding_bag, offsets": Call(
        "embedding_bag", lambda d, v: bags(d, at("cpu", 1), torch.tensor([0, v, 2]), mode="sum"), "offsets"
    ),
    "one_hot": Call("one_hot", lambda d, v: F.one_hot(at(d, v), 3), "input"),
    "nll_loss": Call("nll_loss", lambda d, v: F.nll_loss(data(d, 2, 3), at(d, v)), "target"),
    "cross_entropy": Call("cross_entropy", lambda d, v: F.cross_entropy(data(d, 2, 3), at(d, v)), "target"),
    "cross_entropy, sequence": Call(
        "cross_entropy",
        lambda d, v: F.cross_entropy(data(d, 1, 3, 2), at(d, v)[None], data(d, 3).detach(), label_smoothing=0.1),
        "target",
        (0, 1),
    ),
    "multi_margin_loss": Call("multi_margin_loss", lambda d, v: F.multi_margin_loss(data(d, 2, 3), at(d, v)), "target"),
    "binary_cross_entropy": Call(
        "binary_cross_entropy",
        lambda d, v: F.binary_cross_entropy(data(d, 2), at(d, v).float()),
        "target",
        valid=(0, 1),
    ),
    "ctc_loss": Call(
        "ctc_loss",
        lambda d, v: F.ctc_loss(data(d, 4, 1, 3), torch.tensor([[2, v, -7]]).to(d), [4], [2]),
        "targets",
        (0, 1),
    ),
    **{name: roi(name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
}


def with_gradients(result, leaves=None):
    """The result and the gradient of each leaf that it came from, on the host."""
    if not result.requires_grad:
        return [result.cpu()]
    leaves, nodes = (leaves, []) if leaves else ([], [result.grad_fn])
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            leaves.append(node.variable)
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    weights = data(result.device, *result.shape).detach().to(result.dtype)
    return [tensor.detach().cpu() for tensor in (result, *torch.autograd.grad(result, leaves, weights))]
