"""Declared checks under torch.compile."""

import inspect

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

import safeops
from safeops import checks
from safeops._backends.torch.intercept import declared_graphs
from tests.backends.torch.compiled.conftest import fresh_compiler  # noqa: F401
from tests.backends.torch.declared.ops import RULES, ints, lookup_op, rows
from tests.backends.torch.declared.test_functions import gather
from tests.backends.torch.skip.training import skips

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"test_compiled.py:{start + next(number for number, line in enumerate(lines) if text in line)}"


@safeops.checked(
    picks=checks.index("table", negative=True, ignore="padding"),
    starts=checks.offsets("table"),
    share=checks.within(0, 1),
)
def blend(table, picks, starts, share, padding=99):
    return table.sum() * share.sum() + picks.sum() + starts.sum()


def test_a_function_and_an_op_are_checked_in_one_graph_at_their_own_lines():
    seen = []
    lookup = lookup_op(seen, **RULES)

    def step(table, ids, picks, starts, share):
        found = lookup(table, ids)
        return found.sum() + blend(table, picks, starts, share)

    def run(count=4, ids=(1, -1), picks=(-4, 99), starts=(0, 4), share=1.0):
        table = rows("cpu", count)
        optimizer = torch.optim.SGD([table])
        compiled(table, *(ints("cpu", *each) for each in (ids, picks, starts)), torch.tensor([0, share])).backward()
        optimizer.step()
        return table.grad.tolist()

    compiled = step
    expected = run()
    safeops.enable()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    assert run() == expected
    run(6, ids=(5, 0), picks=(-6, 5), starts=(0, 6))
    for bad, said, line in (
        ({"ids": (0, 4)}, r"index 4 at ids\[1\] is outside \[0, 4\) for dim 0", "lookup("),
        ({"picks": (-5, 0)}, r"blend: index -5 at picks\[0\] is outside \[-4, 4\)", "blend("),
        ({"starts": (0, 5)}, r"offset 5 at starts\[1\] is outside \[0, 5\)", "blend("),
        ({"starts": (1, 2)}, "is not 0", "blend("),
        ({"share": 1.5}, r"value 1.5 at share\[1\]", "blend("),
    ):
        with pytest.raises(safeops.BadInputError, match=said) as caught:
            run(**bad)
        assert caught.value.where.endswith(line_of(step, line))
    safeops.enable(mode="skip")
    run(ids=(0, 4))
    assert skips() == 1 and max(each.max() for each in seen[-2:]) == 3
    safeops.enable(disable="blend")
    run(picks=(-5, 0))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_with_safeops_off_many_declared_functions_each_compile_whole():
    for size in range(1, 11):
        function = safeops.checked(ids=checks.index(size))(eval(f"lambda ids: ids + {size}"))
        assert torch.compile(function, fullgraph=True, backend="eager")(ints("cpu", 20)).item() == 20 + size


def test_inside_a_custom_forward_it_is_checked_at_once():
    launch = safeops.checked(ids=checks.index("table"))(lambda table, ids: table * ids.sum())

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, table, ids):
            ctx.save_for_backward(ids)
            return launch(table, ids)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].sum(), None

    safeops.enable(mode="defer")
    compiled = torch.compile(lambda *given: Lookup.apply(*given), fullgraph=True, backend="aot_eager")
    compiled(rows("cpu"), ints("cpu", 3))
    with pytest.raises(safeops.BadIndexError):
        compiled(rows("cpu"), ints("cpu", 4))


def test_a_triton_launch_gets_its_checks_in_the_graph(monkeypatch):
    """Inductor cannot build a Triton kernel without a GPU, so the graph runs as it is, in the interpreter."""
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    kernel = safeops.checked(**RULES)(triton.jit(gather))
    kernel.run = InterpretedFunction(gather).run

    def aot_eager(graph, inputs):
        declared_graphs._add_checks(graph)
        return graph

    def step(table, ids):
        out = torch.zeros(2, 2)
        kernel[(2,)](out, table, ids, None, WIDTH=2)
        return out

    safeops.enable()
    safeops._backends.torch.intercept.compiler.why_unfit()
    compiled, table = torch.compile(step, fullgraph=True, backend=aot_eager), rows("cpu", 5).detach()[:4]
    assert compiled(table, ints("cpu", 3, -1)).tolist() == [[6, 7], [0, 0]]
    with pytest.raises(safeops.BadIndexError, match=r"^gather: index 4 at ids\[1\]"):
        compiled(table, ints("cpu", 0, 4))


def test_an_op_that_the_compiler_breaks_up_is_still_checked():
    @safeops.checked(ids=checks.index("table"))
    @torch.library.triton_op("mine::broken_up", mutates_args=())
    def broken_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return ids + 1

    safeops.enable()
    compiled = torch.compile(lambda *given: broken_up(*given), fullgraph=True)
    compiled(rows("cpu").detach(), ints("cpu", 3))
    with pytest.raises(safeops.BadIndexError, match=r"^mine::broken_up: index 4"):
        compiled(rows("cpu").detach(), ints("cpu", 4))


def test_an_export_holds_nothing_of_ours_and_that_is_said(caplog):
    class Model(torch.nn.Module):
        def forward(self, table, ids):
            return blend(table, ids, ids, table)

    safeops.enable()
    assert "safeops" not in torch.export.export(Model(), (rows("cpu"), ints("cpu", 9))).graph_module.code
    assert caplog.text.count("torch.export records it") == 1
