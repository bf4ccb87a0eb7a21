"""One small call for each op name. Each takes a device and a value that is valid when it is 1."""

import torch
import torch.nn.functional as F
from torchvision import ops


def values(device, *shape):
    count = torch.Size(shape).numel()
    return ((torch.arange(count, device=device) + 1) / (count + 1)).reshape(shape).requires_grad_()


def index(device, value):
    return torch.tensor([0, value], device=device)


def roi(op):
    def call(device, value):
        boxes = torch.tensor([[value, 0.0, 0, 3, 3]], device=device)
        return op(values(device, 2, 4, 5, 5), boxes, 2)

    return call


def nms(device, value):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]], device=device)
    return ops.nms(boxes, values(device, 3).detach(), 0.5)


CHECKABLE = {
    "index_put": lambda d, v: values(d, 3).index_put((index(d, v),), values(d, 2)),
    "index": lambda d, v: values(d, 3)[index(d, v)],
    "gather": lambda d, v: values(d, 3).gather(0, index(d, v)),
    "scatter": lambda d, v: values(d, 3).scatter(0, index(d, v), values(d, 2)),
    "scatter_add": lambda d, v: values(d, 3).scatter_add(0, index(d, v), values(d, 2)),
    "scatter_reduce": lambda d, v: values(d, 3).scatter_reduce(0, index(d, v), values(d, 2), "amax"),
    "index_select": lambda d, v: values(d, 3).index_select(0, index(d, v)),
    "index_add": lambda d, v: values(d, 3).index_add(0, index(d, v), values(d, 2)),
    "index_copy": lambda d, v: values(d, 3).index_copy(0, index(d, v), values(d, 2)),
    "index_fill": lambda d, v: values(d, 3).index_fill(0, index(d, v), 2.0),
    "take": lambda d, v: values(d, 3).take(index(d, v)),
    "put": lambda d, v: values(d, 3).put(index(d, v), values(d, 2)),
    "masked_scatter": lambda d, v: values(d, 3).masked_scatter(torch.arange(3, device=d) < abs(v), values(d, 2)),
    "embedding": lambda d, v: F.embedding(index(d, v), values(d, 3, 2)),
    "embedding_bag": lambda d, v: F.embedding_bag(index(d, v)[None], values(d, 3, 2)),
    "one_hot": lambda d, v: F.one_hot(index(d, v), 3),
    "nll_loss": lambda d, v: F.nll_loss(values(d, 2, 3), index(d, v)),
    "cross_entropy": lambda d, v: F.cross_entropy(values(d, 1, 3, 1, 2), index(d, v)[None, None]),
    "binary_cross_entropy": lambda d, v: F.binary_cross_entropy(values(d, 2) * v, values(d, 2)),
    "multinomial": lambda d, v: torch.multinomial(torch.tensor([0, 1 if v == 1 else torch.nan], device=d) / 1, 1),
    "roi_align": roi(ops.roi_align),
    "roi_pool": roi(ops.roi_pool),
    "ps_roi_align": roi(ops.ps_roi_align),
    "ps_roi_pool": roi(ops.ps_roi_pool),
    "ctc_loss": lambda d, v: F.ctc_loss(values(d, 4, 1, 3), torch.tensor([[2, v]], device=d), [4], [2]),
}
CALLS = {
    **CHECKABLE,
    "nms": nms,
    "nonzero": lambda d, v: index(d, v).nonzero(),
    "masked_select": lambda d, v: values(d, 2).masked_select(index(d, v) > 0),
}
