"""`safeops.checked` on a `torch.library` op."""

import contextlib
import json

import pytest
import torch
from torch import Tensor

import safeops
from safeops import checks
from tests.backends.torch.declared.ops import RULES, ints, lookup_op, name_of, rows
from tests.backends.torch.skip.training import skips

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_it_is_checked_however_it_is_called(place, context):
    lookup = lookup_op(**RULES)
    packet = getattr(torch.ops.mine, name_of(lookup).partition("::")[2])
    source = f"def f(table, ids):\n  return torch.ops.mine.{packet.__name__}(table, ids)\n"
    scripted = torch.jit.CompilationUnit(source).f
    table = rows(place)
    lookup(table, ints(place, 4))  # with safeops off, nothing notices
    safeops.enable()
    with context():
        for call in (lookup, packet, packet.default, lambda table, ids: packet(ids=ids, table=table), scripted):
            assert call(table, ints(place, 3, -1)).tolist() == [[6, 7], [6, 7]]
            with pytest.raises(RuntimeError, match=rf"{name_of(lookup)}: index 4 at ids\[1\] is outside \[0, 4\)"):
                call(table, ints(place, 0, 4))
        with pytest.raises(safeops.BadIndexError, match=r"offset 1 at starts\[0\] is not 0"):
            lookup(table, ints(place, 0), ints(place, 1, 2))


def test_an_op_from_define_is_checked_whenever_its_kernels_and_its_gradient_come(place):
    safeops.enable()
    library = torch.library.Library("mine", "FRAGMENT")
    library.define(f"pick_{place.type}(Tensor values, Tensor at, int dim=-1, *, int padding=-5) -> Tensor")
    op = getattr(torch.ops.mine, f"pick_{place.type}")
    safeops.checked(at=checks.index("values", "dim", ignore="padding"))(op)
    library.impl(op.__name__, lambda values, at, dim=-1, padding=-5: values * 2, "CompositeExplicitAutograd")
    torch.library.register_autograd(op.default, lambda ctx, gradient: (gradient * 3, None), lib=library)
    table = rows(place)
    assert torch.autograd.grad(op(table, ints(place, 1, -5)).sum(), table)[0].unique().tolist() == [3]
    op(table, ints(place, 3, 9), 0, padding=9)
    with pytest.raises(safeops.BadIndexError, match=r"index 2 at at\[0\] is outside \[0, 2\) for dim 1"):
        op(table, ints(place, 2))


def test_the_ops_inside_stay_guarded_and_a_composite_op_is_checked_too(place):
    library = torch.library.Library("mine", "FRAGMENT")
    library.define(f"composite_{place.type}(Tensor table, Tensor ids) -> Tensor")
    library.impl(f"composite_{place.type}", lambda table, ids: table[ids], "CompositeImplicitAutograd")
    op = safeops.checked(ids=checks.index(9))(getattr(torch.ops.mine, f"composite_{place.type}"))
    safeops.enable()
    for context in (contextlib.nullcontext, torch.inference_mode):
        for value, blamed in ((9, "mine::composite"), (8, "index: ")):
            with context(), pytest.raises(safeops.BadIndexError, match=f"^{blamed}"):
                op(rows(place), ints(place, value))
    assert op(rows(place), ints(place, 1)).requires_grad


@pytest.mark.parametrize("mode", ["async", "defer"])
def test_a_waiting_mode_does_not_wait_and_backward_gets_the_replacement(simulate, mode):
    simulator, seen = simulate(), []
    lookup = lookup_op(seen, **RULES)
    safeops.enable(mode=mode)
    table, ids, starts = rows("npu"), ints("npu", 1, 9, -1), ints("npu", 0, 4)
    simulator.syncs = 0
    result = lookup(table, ids, starts)
    assert simulator.syncs == 0
    with pytest.raises(safeops.BadIndexError, match=r"index 9 at ids\[1\].*ignored -1") as caught:
        result.sum().backward()
        safeops.check()
    assert caught.value.where.startswith("tests/backends/torch/declared/test_ops.py")
    assert seen and {tuple(each.tolist()) for each in seen} == {(1, 3, -1)}
    assert ids.tolist() == [1, 9, -1]


def test_skip_drops_the_step(place):
    def train(*batches):
        table = rows(place)
        optimizer = torch.optim.SGD([table], lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            lookup(table, ints(place, *batch)).square().sum().backward()
            optimizer.step()
        return table.tolist()

    seen = []
    lookup = lookup_op(seen, **RULES)
    expected = train([0, 1], [2])
    safeops.enable(mode="skip")
    assert train([0, 1], [3, 4], [2]) == expected
    assert skips() == 1
    assert max(each.max().item() for each in seen) == 3


def test_it_is_checked_at_once_inside_a_function_that_saves_the_original(device):
    lookup = lookup_op(**RULES)

    class Outer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, table, ids):
            return lookup(table, ids)

    safeops.enable(mode="defer")
    with pytest.raises(safeops.BadIndexError):
        Outer.apply(rows(device), ints(device, 4))


def test_an_op_that_writes_at_its_index_is_checked_at_once_and_spoils_nothing(device):
    @safeops.checked(slots=checks.index("cache"))
    @torch.library.custom_op("mine::store", mutates_args=["cache"])
    def store(cache: Tensor, slots: Tensor) -> None:
        cache.index_fill_(0, slots % len(cache), 1)

    safeops.enable(mode="defer")
    cache = torch.zeros(3).to(device)
    store(cache, ints(device, 1))
    with pytest.raises(safeops.BadIndexError):
        store(cache, ints(device, 0, 3))
    assert cache.tolist() == [0, 1, 0]


def test_a_checked_float_keeps_its_gradient(device):
    @safeops.checked(share=checks.within(0, 1))
    def doubled(share):
        return share * 2

    safeops.enable(mode="defer")
    share = torch.tensor([0, 0.5, 1]).to(device).requires_grad_()
    doubled(share).sum().backward()
    assert share.grad.tolist() == [2, 2, 2]


def test_settings_reach_it_by_its_name(device, tmp_path):
    seen = []
    lookup = lookup_op(seen, **RULES)
    safeops.enable(disable=name_of(lookup))
    lookup(rows(device), ints(device, 4))
    safeops.enable(fallback=name_of(lookup))
    assert lookup(rows(device), ints(device, 1)).device == device
    assert seen[-1].device.type == "cpu"
    for mode in ("debug", "raise", "async"):
        safeops.enable(mode=mode, dump=tmp_path / mode, report=tmp_path / f"{mode}.jsonl")
        assert lookup(rows(device), ints(device, 1)).tolist() == [[2, 3]]
        with pytest.raises(safeops.BadIndexError, match="safeops replay"):
            lookup(rows(device), ints(device, 4)).tolist()
        events = [json.loads(line) for line in (tmp_path / f"{mode}.jsonl").read_text().splitlines()]
        assert name_of(lookup) in [event.get("op") for event in events]


def test_defining_it_again_takes_the_new_declaration(place):
    safeops.enable()

    @safeops.checked(ids=checks.index("table"))
    @torch.library.custom_op("mine::again", mutates_args=())
    def again(table: Tensor, ids: Tensor) -> Tensor:
        return ids.clone()

    again(rows(place), ints(place, 3))

    @safeops.checked(ids=checks.index(2))
    @safeops.checked(share=checks.within(0, 1))
    @torch.library.custom_op("mine::again", mutates_args=())
    def again(ids: Tensor, share: Tensor, table: Tensor) -> Tensor:
        return ids.clone()

    for ids, share, blamed in ((3, 1, "ids"), (1, 2, "share")):
        with pytest.raises(safeops.BadInputError, match=f"at {blamed}"):
            again(ints(place, ids), ints(place, share), rows(place))


def test_torchs_own_test_of_an_op_passes():
    safeops.enable()
    torch.library.opcheck(lookup_op(**RULES), (rows("cpu"), ints("cpu", 1, 2)))


def test_a_wrong_declaration_is_refused_at_the_decorator():
    lookup = lookup_op()
    with pytest.raises(safeops.ConfigError, match=r"'tabel' is not a parameter of mine::lookup.* Did you mean 'table'"):
        safeops.checked(ids=checks.index("tabel"))(lookup)
    with pytest.raises(safeops.ConfigError, match="is a built-in op"):
        safeops.checked(index=checks.index("self"))(torch.ops.aten.take)
    with pytest.raises(safeops.ConfigError, match=f"no op .*Did you mean '{name_of(lookup)}'"):
        safeops.checked(ids=checks.index("table"))(name_of(lookup).replace("lookup", "lokup"))


def test_the_decorator_may_go_beneath_custom_op_even_with_annotations_as_text():
    @torch.library.custom_op("mine::beneath", mutates_args=())
    @safeops.checked(ids=checks.index("table"))
    def beneath(table: "torch.Tensor", ids: "torch.Tensor") -> "torch.Tensor":
        return ids.clone()

    safeops.enable()
    with pytest.raises(safeops.BadIndexError):
        beneath(rows("cpu"), ints("cpu", 4))
