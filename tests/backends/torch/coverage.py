"""Whether safeops guards an op on this torch, found out by calling it. In `graph` mode the call is traced first."""

import contextlib
import warnings

import torch
import torch.nn.functional as F
from torchvision import ops

import safeops
from safeops._core import catalog
from safeops._core.evidence.history import History
from safeops._core.runtime.state import state
from tests.backends.torch.bad_calls import CASES, IMAGE

MODES = ("eager", "graph")
SPARSE = ("sparse_coo_tensor", "sparse_compressed_tensor")
_ROWS, _PAIR = torch.ones(3), torch.ones(2)


def _boxes(x):
    """Two boxes, with a NaN for a bad `x`."""
    return torch.ones(2, 4) * (1 - x).sqrt()[:, None]


def _roi(name):
    return lambda x: getattr(ops, name)(torch.ones(4, 4, 5, 5)[:3], F.pad(x[:, None].float(), (0, 4)), 2)


def _assign(x):
    table = _ROWS.clone()
    table[x] = 0.0
    return table


# Each takes two integers: [0, 1] is valid, and [0, 3] is refused or warned of. The roi and CTC kernels do not
# check, so their tensors have spare memory behind them.
_CHECKED = {
    "index_put": _assign,
    "index": lambda x: _ROWS[x],
    "gather": lambda x: _ROWS.gather(0, x),
    "scatter": lambda x: _ROWS.scatter(0, x, _PAIR),
    "scatter_add": lambda x: _ROWS.scatter_add(0, x, _PAIR),
    "index_select": lambda x: _ROWS.index_select(0, x),
    "index_add": lambda x: _ROWS.index_add(0, x, _PAIR),
    "index_copy": lambda x: _ROWS.index_copy(0, x, _PAIR),
    "index_fill": lambda x: _ROWS.index_fill(0, x, 0.0),
    "take": lambda x: _ROWS.take(x),
    "put": lambda x: _ROWS.put(x, _PAIR),
    "masked_scatter": lambda x: _ROWS.masked_scatter(torch.arange(3) < x[1], _PAIR),
    "embedding": lambda x: F.embedding(x, torch.ones(3, 2)),
    "embedding_bag": lambda x: F.embedding_bag(x, torch.ones(3, 2), torch.tensor([0])),
    "one_hot": lambda x: F.one_hot(x, 3),
    "nll_loss": lambda x: F.nll_loss(torch.ones(2, 3), x),
    "cross_entropy": lambda x: F.cross_entropy(torch.ones(2, 3), x),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x / 2, _PAIR),
    "binary_cross_entropy_with_logits": lambda x: F.binary_cross_entropy_with_logits(_PAIR, x.float()),
    "multinomial": lambda x: torch.multinomial(2.0 - x, 1),
    "ctc_loss": lambda x: F.ctc_loss(torch.ones(5, 1, 3)[:4], x[None, 1:], torch.tensor([4]), torch.tensor([1])),
    "nms": lambda x: ops.nms(_boxes(x), _PAIR, 0.5),
    "batched_nms": lambda x: ops.batched_nms(_boxes(x), _PAIR, x, 0.5),
    **{name: _roi(name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
}
_CHECKED.update({op: CASES[op].run for op in catalog.OPS if op in CASES})
if hasattr(torch.Tensor, "scatter_reduce_"):
    _CHECKED["scatter_reduce"] = lambda x: _ROWS.scatter_reduce(0, x, _PAIR, "amax")

# These have nothing to check, and their one remedy leaves no trace on the CPU.
_REMEDIED = {"nonzero": lambda x: x.nonzero(), "masked_select": lambda x: x.masked_select(x > 0)}


class _Model(torch.nn.Module):
    """A trace keeps only its module's tensors differentiable."""

    def __init__(self, function):
        super().__init__()
        self.function, self.image = function, IMAGE

    def forward(self, x):
        return self.function(x)


def guarded(op, mode):
    """True or False, or None if torch has no such op."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if op == "schedule":
            return _schedule_is_guarded()  # a scheduler runs in Python, whatever runs the model
        function = _CHECKED.get(op) or _REMEDIED.get(op)
        if function is None:  # a name that torch does have needs a call here
            assert not any(hasattr(owner, op) for owner in (torch, F, ops)) or op == "scatter_reduce"
            return None
        if op in SPARSE and _is_out_of_reach(op):  # the bad call would crash
            return False
        if mode == "graph":
            function = torch.jit.trace(_Model(function), torch.tensor([0, 1]), check_trace=False)
        elif mode == "compiled":
            function = _compiled(op, function)
        elif mode == "captured":
            return _is_checked_in_replay(op, function)
        return _is_checked(op, function) if op in _CHECKED else _is_intercepted(op, function)


def _is_out_of_reach(op):
    with safeops.guard():
        return state.status["torch", op] is not None


def _whole(op, result):
    """Only the gradient of `grid_sample` can crash, so that is what is checked."""
    if op == "grid_sample" and result.device.type == "cpu":
        result.sum().backward()
    elif op == "grid_sample":  # the grid's gradient alone, since a capture cannot copy the image's to the host
        torch.autograd.grad(result.sum(), [torch.autograd.graph.GradientEdge(*result.grad_fn.next_functions[1])])
    return result.shape


def _is_checked(op, function):
    """Whether safeops speaks up, under this op's name."""
    state.history = History()
    with contextlib.suppress(RuntimeError, IndexError), safeops.guard():
        safeops.safe_loss(lambda x: _whole(op, function(x)))(torch.tensor([0, 3]))
    return any(event.kind in ("fault", "suspect") and event.op == op for event in safeops.events())


def _compiled(op, function):
    from tests.backends.torch.inductor import allow_simulated_device

    def grouped(x):  # the compiler takes only half precision
        left, right = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((8, 8), (2, 8, 8)))
        return torch._grouped_mm(left, right, (x * 4 + 4).int())

    def asserted(x):  # the compiler drops an assert that has no message
        torch._assert_async(x[1] < 3, "too large")
        return x + 1

    torch._dynamo.reset()
    allow_simulated_device()
    compiled = torch.compile({"_grouped_mm": grouped, "_assert_async": asserted}.get(op, function))
    with safeops.guard():
        compiled(torch.tensor([0, 1]))
    return compiled


def _is_checked_in_replay(op, function):
    """On the simulated device, which like CUDA cannot capture an op that reads it."""
    from tests.backends.torch.graphs import capture

    safeops.testing.simulate()
    state.history, x, host = History(), torch.tensor([0, 1], device="npu"), (_ROWS, _PAIR)
    try:
        globals().update(_ROWS=_ROWS.to("npu"), _PAIR=_PAIR.to("npu"))
        with torch.device("npu"), safeops.guard(disable="ascend-index-put"):
            try:
                graph, _ = capture(lambda: safeops.safe_loss(lambda x: _whole(op, function(x)))(x))
            except RuntimeError as error:
                if "capturing" in str(error):
                    return None
                raise
            x[1] = 3
            graph.replay()
    except (safeops.BadInputError, NotImplementedError):  # the device lacks sparse kernels
        pass
    finally:
        globals().update(zip(("_ROWS", "_PAIR"), host))
        safeops.testing.simulate()
    return any(event.kind in ("fault", "suspect") and event.op == op for event in safeops.events())


def _is_intercepted(op, function):
    with safeops.guard(fallback=op):
        state.plans.clear()  # each intercepted call leaves one
        function(torch.tensor([0, 1], device="npu" if hasattr(torch, "npu") else "cpu"))  # the gate passes host reads
        return any(key[1].op == op for key in state.plans)


def _schedule_is_guarded():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)
    try:
        with safeops.guard():
            for _ in range(12):
                schedule.step()
    except ValueError as error:
        return isinstance(error, safeops.ScheduleError)
    return False
