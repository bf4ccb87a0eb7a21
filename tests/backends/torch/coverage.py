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
from safeops._doctor.probe import cases
from safeops._doctor.probe.torch_kit import KIT
from safeops._ops.samples import SampleDraw
from tests.backends.torch.bad_calls import CASES, IMAGE

MODES = ("eager", "graph")
SPARSE = ("sparse_coo_tensor", "sparse_compressed_tensor")


def _roi(name):
    return lambda x: getattr(ops, name)(torch.ones(4, 4, 5, 5)[:3], F.pad(x[:, None].float(), (0, 4)), 2)


# Each takes two integers: [0, 1] is valid, and [0, 3] is refused or warned of. Any other op is called on its samples.
# The roi and CTC kernels do not check, so their tensors have spare memory behind them.
_CHECKED = {
    "ctc_loss": lambda x: F.ctc_loss(torch.ones(5, 1, 3)[:4], x[None, 1:], torch.tensor([4]), torch.tensor([1])),
    **{name: _roi(name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    **{op: CASES[op].run for op in catalog.OPS if op in CASES},
}

# These have nothing to check, and their one remedy leaves no trace on the CPU.
_REMEDIED = {"nonzero": lambda x: x.nonzero(), "masked_select": lambda x: x.masked_select(x > 0)}


def _on_samples(row, device):
    """A function like those of `_CHECKED`. A bad constant cannot depend on its argument, so that is always bad."""
    KIT.select(device, None)
    case = cases.usual_case(row, SampleDraw())
    pairs, constants = list(zip(case.spoiled().tensors(KIT), case.tensors(KIT))), case.spoiled().sample.constants
    return lambda x: row.call(*[torch.where(x[1] == 3, bad, good) for bad, good in pairs], *constants)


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
        row = next((row for row in KIT.rows if row.op == op), None)
        if row is None or (op == "scatter_reduce" and not hasattr(torch.Tensor, "scatter_reduce_")):
            assert not any(hasattr(owner, op) for owner in (torch, F, ops)) or op == "scatter_reduce"
            return None
        if op in SPARSE and _is_out_of_reach(op):  # the bad call would crash
            return False
        if mode == "captured":
            safeops.testing.simulate()
        function = _CHECKED.get(op) or _REMEDIED.get(op) or _on_samples(row, "npu" if mode == "captured" else "cpu")
        sample = row.drawn(SampleDraw())
        is_always_bad = sample.bad is not None and sample.bad.argument >= len(sample.inputs)
        if mode == "captured":
            return _is_checked_in_replay(op, function, is_always_bad)
        if is_always_bad:
            return _is_checked(op, lambda x: _as_in(mode, op, function)(x))
        function = _as_in(mode, op, function)
        return _is_intercepted(op, function) if op in _REMEDIED else _is_checked(op, function)


def _as_in(mode, op, function):
    if mode == "graph":
        return torch.jit.trace(_Model(function), torch.tensor([0, 1]), check_trace=False)
    return _compiled(op, function) if mode == "compiled" else function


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


def _is_checked_in_replay(op, function, is_always_bad):
    """On the simulated device, which like CUDA cannot capture an op that reads it."""
    from tests.backends.torch.graphs import capture

    state.history, x = History(), torch.tensor([0, 1], device="npu")
    try:
        with torch.device("npu"), safeops.guard(disable="ascend-index-put"):
            try:
                graph, _ = capture(lambda: safeops.safe_loss(lambda x: _whole(op, function(x)))(x))
            except RuntimeError as error:
                is_refused_by_torch = is_always_bad and not isinstance(error, safeops.BadInputError)
                if "capturing" in str(error) or is_refused_by_torch:
                    return None
                raise
            x[1] = 3
            graph.replay()
    except (safeops.BadInputError, NotImplementedError):  # the device lacks sparse kernels
        pass
    finally:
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
