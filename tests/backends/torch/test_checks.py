"""Bad input is refused before launch, and the device stays usable."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import safeops
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.reach import each_checked_form

each_call = pytest.mark.parametrize("form", CALLS)


@each_checked_form
@pytest.mark.parametrize("value", [3, -4])
def test_bad_input_is_named_and_the_device_goes_on(place, form, value):
    call = CALLS[form]
    if place.type == "cuda" and "max_norm" in form and torch.__version__ >= "2.14":
        call = call._replace(valid=(-3, 3))  # rescaling comes first, and counts from the end there
    expected = with_gradients(call.run(place, 1))
    safeops.enable(devices=place.type)
    with pytest.raises(safeops.BadInputError) as caught:
        call.run(place, value)
    error = caught.value
    assert (error.op, error.argument, error.position, error.valid) == (call.op, *call[2:])
    assert (error.value, error.count, error.device) == (value, 1, str(place))
    assert "calls.py:" in error.where
    torch.testing.assert_close(with_gradients(call.run(place, 1)), expected)


@each_call
def test_the_same_input_kills_an_unguarded_device(simulate, form):
    with pytest.raises(RuntimeError, match="507018"), safeops.guard(mode="off"):
        CALLS[form].run("npu", 3).cpu()


@each_call
def test_a_check_adds_one_sync_at_most_forward_and_backward(simulate, form):
    simulator = simulate()
    with_gradients(CALLS[form].run("npu", 1))
    stock = simulator.syncs
    safeops.enable()
    with_gradients(CALLS[form].run("npu", 1))  # a rewrite's first use waits for its trial
    simulator.reset()
    with_gradients(CALLS[form].run("npu", 1))
    calls = 2 if "max_norm" in form else 1  # it first rescales the rows in a call of its own
    assert simulator.syncs <= stock + calls


def test_masks_and_host_indices_add_no_sync(simulate):
    simulator, table = simulate(), torch.zeros(3, 4, device="npu")
    mask = table > 0
    safeops.enable()
    table[mask] = 1.0  # a rewrite's first use waits for its trial
    simulator.reset()
    table[mask] = 1.0
    table[torch.tensor([0, 2]), torch.tensor([1, 3])] = torch.ones(2, device="npu")
    table[torch.tensor([0, 2])]
    table.masked_scatter(mask, table)
    assert simulator.syncs == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda t, i: t.index_put_((i,), t.new_ones(2)),
        lambda t, i: t.scatter_(0, i, 1.0),
        lambda t, i: t.index_add_(0, i, t.new_ones(2)),
        lambda t, i: t.index_fill_(0, i, 1.0),
        lambda t, i: t.put_(i, t.new_ones(2)),
        lambda t, i: torch.index_select(t.new_ones(3), 0, i, out=t[:2]),
        lambda t, i: t.masked_scatter_(t == 0, t.new_ones(2)),
    ],
)
@pytest.mark.parametrize("fallback", [None, "index_put,scatter,index_add,index_fill,put,index_select,masked_scatter"])
def test_a_refused_write_has_written_nothing(place, write, fallback):
    target = torch.zeros(3, device=place)
    with pytest.raises(safeops.BadInputError), safeops.guard(fallback=fallback):
        write(target, at(place, 3))
    assert target.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("offsets", "said"),
    [([1, 2], r"offset 1 at offsets\[0\] is not 0"), ([0, 3, 2], r"offsets\[2\] makes the offsets fall")],
)
def test_offsets_start_at_zero_and_never_fall(place, offsets, said):
    if place.type == "cuda" and offsets[0]:
        pytest.skip("CUDA starts the first bag at 0 whatever its offset")
    with pytest.raises(safeops.BadInputError, match=said), safeops.guard():
        F.embedding_bag(
            torch.zeros(4, dtype=torch.long, device=place), data(place, 3, 2), torch.tensor(offsets).to(place)
        )


@pytest.mark.parametrize(
    ("row", "said"),
    [([0.0, 0.0], r"input\[1\] leaves nothing"), ([1.0, -1.0], "softmax"), ([1, float("inf")], "inf at")],
)
def test_multinomial_refuses_rows_it_cannot_draw_from(place, row, said):
    with pytest.raises(safeops.BadValueError, match=said), safeops.guard():
        torch.multinomial(torch.tensor([[1.0, 1.0], row], device=place), 1)


def test_one_hot_without_a_class_count_refuses_only_negatives(place):
    safeops.enable()
    assert F.one_hot(at(place, 9)).shape == (2, 10)
    with pytest.raises(safeops.BadIndexError, match="one_hot: label -1"):
        F.one_hot(at(place, -1))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", ["one_hot", "cross_entropy", "embedding_bag", "t[i, j] = v"])
def test_checks_hold_without_autograd(place, context, form):
    with pytest.raises(safeops.BadIndexError) as caught, safeops.guard(), context():
        CALLS[form].run(place, 3)
    assert caught.value.op == CALLS[form].op


def test_edge_cases_that_torch_accepts_stay_valid(place):
    safeops.enable()
    table, nothing = data(place, 3, 3), torch.zeros(0, dtype=torch.long, device=place)
    assert table[at(place, -3)].shape == table[at(place, 0)].shape == (2, 3)
    assert table[nothing, at(place, 99)[1:]].shape == (0,)
    assert table.gather(1, nothing.reshape(3, 0)).shape == (3, 0)
    assert data(place).gather(0, at(place, 0)[0]).shape == ()
    assert F.cross_entropy(data(place, 2, 300), at(place, 255).byte()).isfinite()
    assert F.cross_entropy(data(place, 2, 3), at(place, 255), ignore_index=255).isfinite()
    assert F.cross_entropy(table, table).isfinite()
    assert safeops.events() == []


def test_an_expanded_int32_index_gathers_the_right_rows_on_the_cpu():
    table, rows = data("cpu", 8, 32), torch.tensor([3, 1, 7, 2], dtype=torch.int32)
    with pytest.warns(safeops.SafeOpsWarning, match="widened"), safeops.guard():
        assert torch.equal(table.gather(0, rows[:, None].expand(4, 32)), table[rows.long()])


def test_a_malformed_call_gets_torchs_own_error(place):
    safeops.enable()
    for call in (
        lambda t: t.gather(5, at(place, 1)),
        lambda t: t[at(place, 1).float()],
        lambda t: t[(at(place, 1),) * 2],
    ):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            call(data(place, 3))
        assert not isinstance(caught.value, safeops.SafeOpsError)


@pytest.mark.parametrize("op", ["nms", "batched_nms"])
def test_a_nan_box_warns_once_and_nms_still_runs(place, op):
    boxes = torch.tensor([[0, 0, 4, 4], [0, float("nan"), 4, 4]], device=place)
    arguments = (boxes, data(place, 2).detach(), *[at(place, 0)] * (op == "batched_nms"), 0.5)
    expected = getattr(ops, op)(*arguments).tolist()
    with pytest.warns(safeops.SafeOpsWarning, match=rf"^{op}: value NaN at boxes\[1, 1\]") as caught, safeops.guard():
        results = [getattr(ops, op)(*arguments).tolist() for _ in range(2)]
    assert (results, len(caught)) == ([expected] * 2, 1)
    assert [(event.kind, event.count) for event in safeops.events()] == [("suspect", 2)]


def test_a_scope_does_not_check_other_threads_but_enable_does():
    caught = []

    def bad_call():
        try:
            CALLS["gather"].run("cpu", 3)
        except RuntimeError as error:
            caught.append(isinstance(error, safeops.SafeOpsError))

    def in_a_thread():
        thread = threading.Thread(target=bad_call)
        thread.start()
        thread.join()

    with safeops.guard():
        in_a_thread()
    safeops.enable()
    in_a_thread()
    assert caught == [False, True]


def test_disabling_an_op_also_leaves_the_ops_inside_it_alone():
    safeops.enable(disable="cross_entropy")
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        CALLS["cross_entropy"].run("cpu", 3)
