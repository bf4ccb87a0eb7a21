"""The ops whose input is more than an index: chances, counts, offsets, sparse tensors and asserts."""

import io
import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops import _cli
from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import violations
from safeops._core.runtime.state import state
from tests.backends.torch.bad_calls import CASES, data
from tests.backends.torch.calls import at, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse.*:UserWarning")
each_case = pytest.mark.parametrize("name", CASES)
takes_messages = pytest.mark.skipif(torch.__version__ < "2.1", reason="_assert_async takes no message")
NAN, INF = float("nan"), float("inf")


def require(op, device):
    with safeops.guard():
        if state.status["torch", op] is not None:
            pytest.skip(state.status["torch", op])
    if op.startswith("sparse") and torch.device(device).type not in ("cpu", "cuda"):
        pytest.skip("this device has no sparse tensors")


def outcome(case, device, value):
    return with_gradients(case.run(at(device, value)))


def refused(words):
    return pytest.raises(safeops.BadInputError, match=re.escape(words))


@each_case
@pytest.mark.parametrize("mode", ["raise", "async", "defer", "skip", "debug"])
@pytest.mark.filterwarnings("ignore:dropped a step")
def test_bad_input_is_named_and_valid_input_is_unchanged(place, name, mode):
    case = CASES[name]
    require(case.op, place)
    expected = outcome(case, place, 1)
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    with refused(case.said) as caught, safeops.guard(mode=mode, max_skips=1):
        outcome(case, place, 3)
        optimizer.step()
    assert caught.value.op == case.op and "bad_calls.py:" in caught.value.where
    with safeops.guard(mode=mode):
        torch.testing.assert_close(outcome(case, place, 1), expected, rtol=0, atol=0)


@each_case
def test_a_stand_in_carries_the_call_through_backward_or_it_raises_at_once(place, name):
    case, went_on = CASES[name], []
    require(case.op, place)
    with refused(case.said), safeops.guard(mode="defer"):
        went_on += outcome(case, place, 3)
    assert bool(went_on) == case.waits


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.faults])
def test_the_same_input_kills_an_unguarded_device(simulate, name):
    with pytest.raises(RuntimeError, match="507018"):
        outcome(CASES[name], "npu", 3)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.waits])
def test_a_waiting_mode_adds_no_sync(simulate, name):
    def syncs():
        simulator.reset()
        outcome(CASES[name], "npu", 1)
        return simulator.syncs

    simulator = simulate()
    stock = syncs()
    safeops.enable(mode="defer", disable="ascend-index-put")
    assert syncs() == stock


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("sparse")])
def test_a_faulting_kernel_is_bypassed_on_the_host(simulate, name):
    case = CASES[name]
    expected = outcome(case, "cpu", 1)
    simulator = simulate(faulting=[case.op])
    with pytest.raises(RuntimeError, match="507018"):
        outcome(case, "npu", 1)
    simulator.reset()
    safeops.enable(fallback=case.op, devices="npu")
    torch.testing.assert_close(outcome(case, "npu", 1), expected)


@each_case
def test_a_dump_replays(tmp_path, capsys, name):
    case = CASES[name]
    require(case.op, "cpu")
    with refused(case.said), safeops.guard(dump=str(tmp_path)):
        outcome(case, "cpu", 3)
    _cli.main(["replay", str(next(tmp_path.glob("*.npz")))])
    assert case.said in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["defer", "debug"])
def test_draws_keep_their_random_stream_and_infinity_stays_valid(place, mode):
    def draws():
        torch.manual_seed(0)
        halves = torch.full((50,), 0.5, device=place)
        found = [torch.bernoulli(halves), torch.poisson(halves), torch.normal(0.0, halves), torch.normal(halves, 2.0)]
        # In these forms the tensor only gives a shape.
        found += [(halves * 9).bernoulli(0.5), (halves * 9).bernoulli_(p=0.5), torch.normal(0.0, halves * INF)]
        return [each.tolist() for each in found]

    expected = draws()
    with safeops.guard(mode=mode):
        assert draws() == expected


@takes_messages
@pytest.mark.parametrize("mode", ["raise", "async", "defer", "skip", "debug"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64])
def test_a_failed_assert_carries_its_message_as_inert_text(place, mode, dtype):
    with refused("the condition is 0: {mask} of 100% is empty\n"), safeops.guard(mode=mode):
        torch._assert_async(torch.tensor(-1).to(place, dtype), "this one holds")
        torch._assert_async(torch.tensor([0]).to(place, dtype), "{mask} of \x1b[2J 100%\nis empty")
    assert torch.ones(1, device=place).item() == 1


@takes_messages
def test_the_message_of_an_assert_reaches_the_report_and_the_replay(tmp_path, capsys):
    with refused("no tokens"), safeops.guard(dump=str(tmp_path), report=str(tmp_path / "report.jsonl")):
        torch._assert_async(torch.tensor(False), "no tokens")
    assert "no tokens" in (tmp_path / "report.jsonl").read_text()
    _cli.main(["replay", str(next(tmp_path.glob("*.npz")))])
    assert "the condition is 0: no tokens" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
def test_edge_cases_that_torch_accepts_stay_valid(place, mode):
    x = at(place, 1)
    grid = torch.full((1, 1, 1, 2), NAN, device=place)
    with safeops.guard(mode=mode):
        assert F.multi_margin_loss(data(x), x[0]).item() == 0
        assert data(x, 2, 3).repeat_interleave(x[1] + 1, 1, output_size=6).shape == (2, 6)
        assert data(x, 2).repeat_interleave(2).shape == (4,)
        assert torch.segment_reduce(data(x, 3), "sum", lengths=x, unsafe=True).shape == (2,)
        F.grid_sample(data(x, 1, 1, 2, 2), grid, align_corners=False).sum().backward()
        F.grid_sample(data(x, 1, 1, 2, 2).detach(), grid, padding_mode="border", align_corners=False)
        with torch.inference_mode():
            assert torch.ones(2, device=place).repeat_interleave(x, 0, output_size=1).shape == (1,)
            assert torch.ones(2, device=place).repeat_interleave(x, 0).shape == (1,)
    assert safeops.events() == []


@pytest.mark.skipif(not hasattr(torch, "miopen_ctc_loss"), reason="no such op")
@pytest.mark.parametrize("form", [list, torch.tensor], ids=["lists", "tensors"])
def test_rocms_ctc_kernel_is_never_given_a_bad_label(form):
    given = []

    def kernel(log_probs, targets, *_):  # in place of the GPU's, which trusts its labels
        given.append(targets.tolist())
        return log_probs[0, :, 0].clone(), log_probs.clone()

    def loss(label):
        labels = torch.tensor([1, label], dtype=torch.int32)
        return torch.miopen_ctc_loss(torch.zeros(4, 1, 3), labels, form([4]), form([2]), 0, True, False)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for overload in ("miopen_ctc_loss", "miopen_ctc_loss.Tensor"):
            library.impl(overload, kernel, "CPU")
        loss(3)
        with safeops.guard():
            loss(2)
            with refused("ctc_loss: label 3 at targets[1] is outside [0, 3)"):
                loss(3)
    assert given == [[1, 3], [1, 2]]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host_under_a_fallback(simulate):
    safeops.enable(fallback="pack_padded_sequence")
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, device="npu"), [3, 1])
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("npu", "cpu")


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="no such op")
class TestGroups:
    @pytest.mark.parametrize(
        ("left", "right", "size"), [((8, 4), (2, 4, 12), 8), ((2, 8, 4), (4, 12), 12), ((8, 4), (4, 12), 4)]
    )
    def test_the_offsets_end_within_the_grouped_dimension(self, place, left, right, size):
        matrices = torch.ones(left, device=place), torch.ones(right, device=place)
        safeops.enable()
        torch._grouped_mm(*matrices, at(place, size).int())
        with refused(f"offset {size + 1} at offs[1]"):
            torch._grouped_mm(*matrices, at(place, size + 1).int())

    def test_the_scaled_form_is_refused_before_any_kernel(self):
        left, right = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((16, 16), (2, 16, 16)))
        with refused("offset 17 at offs[1]"), safeops.guard():
            torch._scaled_grouped_mm(left, right, torch.ones(16), torch.ones(2, 16), at("cpu", 17).int())

    @pytest.mark.parametrize(
        ("dtype", "by_rows", "ends", "odd"),
        [
            (torch.bfloat16, True, [8, 11, 16], 3),
            (torch.bfloat16, True, [8, 8, 11], None),  # the last group may end anywhere
            (torch.bfloat16, False, [8, 11, 16], None),
            (torch.float32, True, [8, 11, 16], None),
        ],
    )
    def test_the_rule_for_hopper_wants_aligned_groups_where_the_layout_packs_them(self, dtype, by_rows, ends, odd):
        from safeops._backends.torch.bindings.segments import GUARDS

        guard, matrix = GUARDS["_grouped_mm"], torch.ones(16, 16, dtype=dtype)
        bounds = guard.ranges[0].change(guard.checks)(matrix if by_rows else matrix.T, matrix, torch.tensor(ends).int())
        found = [violations.examine(bound.rule, BACKEND.to_numpy(bound.values)) for bound in bounds]
        assert [each.value for each in found if each] == ([odd] if odd else [])


class TestSparse:
    @pytest.fixture(autouse=True)
    def enabled(self):
        require("sparse_coo_tensor", "cpu")
        safeops.enable()

    @pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
    @pytest.mark.parametrize("batch", [(), (2,)])
    def test_each_layout_takes_its_last_index_and_refuses_the_next(self, layout, batch):
        blocks = {"blocksize": (2, 3)} if layout.startswith("b") else {}
        sound = torch.ones(*batch, 4, 12).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
        names = ("crow", "col") if layout.endswith("r") else ("ccol", "row")
        pointers, indices = (getattr(sound, f"{name}_indices")() for name in names)
        make = getattr(torch, f"sparse_{layout}_tensor")
        assert make(pointers, indices, sound.values(), sound.shape, check_invariants=True).to_dense().all()
        with refused(f"index {indices.max() + 1} at {names[1]}_indices"):
            make(pointers, indices + 1, sound.values(), sound.shape)

    @pytest.mark.parametrize("size", [[(3, 3)], []])
    @pytest.mark.parametrize(
        ("pointers", "said"),
        [
            ([1, 1, 2, 2], "offset 1 at crow_indices[0] is not 0"),
            ([0, 2, 1, 2], "step -1 at crow_indices[2]"),
            ([0, 1, 1, 1], "crow_indices ends at 1, but there are 2 values"),
            ([0, 1, 2, 9], "offset 9 at crow_indices[3]"),
        ],
    )
    def test_pointers_rise_from_zero_to_the_count(self, pointers, said, size):
        with refused(said):
            torch.sparse_csr_tensor(pointers, [0, 1], [1.0, 2.0], *size)

    def test_unsorted_indices_are_refused_only_where_torch_would_assert(self):
        parts = ([0, 2], [1, 0], [1.0, 2.0], (1, 2))
        assert torch.sparse_csr_tensor(*parts).to_dense().tolist() == [[2, 1]]
        with refused("step -1 at col_indices[1] leaves the indices unsorted"):
            torch.sparse_csr_tensor(*parts, check_invariants=True)

    @pytest.mark.parametrize("mode", ["raise", "defer"])
    def test_a_tensor_still_shares_its_indices_and_has_a_gradient(self, mode):
        indices, values = torch.tensor([[0, 2]]), torch.ones(2, requires_grad=True)
        with safeops.guard(mode=mode):
            made = torch.sparse_coo_tensor(indices, values, (3,))
            (made.to_dense() * torch.arange(3)).sum().backward()
        assert made._indices().data_ptr() == indices.data_ptr() and values.grad.tolist() == [0, 2]

    def test_construction_is_checked_in_inference_mode(self):
        with refused("index 3 at indices[0][1]"), torch.inference_mode():
            torch.sparse_coo_tensor([[0, 3]], [1.0, 1.0], (3,))

    def test_index_select_counts_from_the_end_and_no_further(self):
        matrix = torch.eye(3).to_sparse()
        assert matrix.index_select(1, at("cpu", -3)).to_dense()[0].tolist() == [1, 1]
        with refused("index_select: index -4 at index[1] is outside [-3, 3) for dim 1"):
            matrix.index_select(1, at("cpu", -4))

    @pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
    def test_a_file_of_the_older_format_loads(self, layout):
        matrix, file = torch.eye(300).to_sparse(layout=getattr(torch, layout)), io.BytesIO()
        torch.save(matrix, file, _use_new_zipfile_serialization=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert torch.equal(torch.load(io.BytesIO(file.getvalue())).to_dense(), torch.eye(300))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older releases trace these ops with fixed sizes")
@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("masked_scatter masked_scatter_", lambda x, i: (x, x > 0, x[0])),
        ("multinomial", lambda x, i: (x, 1)),
        ("_ctc_loss _cudnn_ctc_loss miopen_ctc_loss", lambda x, i: (x[None], i[:, None], i, i)),
        ("max_unpool2d max_unpool3d", lambda x, i: (x, i, x.shape)),
        ("multilabel_margin_loss_forward", lambda x, i: (x, i)),
        ("repeat_interleave.self_Tensor", lambda x, i: (x, i, 0)),
        ("_pack_padded_sequence", lambda x, i: (x, i, False)),
        ("_grouped_mm", lambda x, i: (x, x.T, i)),
    ],
)
def test_a_rule_asks_nothing_of_symbolic_sizes(kernel, arguments):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from safeops._backends.torch.bindings import GUARDS

    guard = GUARDS[kernel]
    mode = FakeTensorMode(shape_env=(shapes := ShapeEnv()))
    tensors = [mode.from_tensor(real, static_shapes=False) for real in (torch.ones(5, 7), torch.ones(5).long())]
    with mode:
        assert guard.bounds(BACKEND, arguments(*tensors), {})
    assert shapes.guards == []
