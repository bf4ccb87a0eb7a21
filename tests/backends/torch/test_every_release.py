"""Uses of torch that wrapping its functions could break. Each exists in every release, and must work in each."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision

import safeops
from safeops._core import catalog
from tests.backends.torch import coverage
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.reach import WRAPS, each_form, needs_dispatcher
from tests.process import output_of, run_script

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IDS = torch.tensor([2, 0, 1])
# What `from torch import gather` gives before safeops is first enabled.
early_gather, early_one_hot = torch._C._VariableFunctions.gather, torch._C._nn.one_hot


@pytest.fixture(autouse=True)
def enabled():
    safeops.enable()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(data("cpu", 3, 3).detach(), freeze=False)

    def forward(self, ids):
        scores = torch.index_select(self.table(ids), 0, ids) * F.one_hot(ids, 3)
        scores = early_gather(scores.index_put((ids, ids), scores[0]), 0, early_one_hot(ids, 3))
        return F.cross_entropy(scores, ids) + torch.gather(scores, dim=1, index=ids.unsqueeze(1)).sum()


def saved(module, save, load):
    file = io.BytesIO()
    save(module, file)
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: saved(torch.jit.script(model), torch.jit.save, torch.jit.load),
        lambda model: torch.jit.trace(model, IDS.flip(0)),
        torch.fx.symbolic_trace,
        lambda model: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    ],
    ids=["script", "trace", "fx", "pickled fx"],
)
def test_a_converted_model_gives_the_same_result_and_gradient(convert):
    torch.testing.assert_close(with_gradients(convert(Model())(IDS)), with_gradients(Model()(IDS)))


@pytest.mark.xfail(not hasattr(torch, "compile"), reason="no compiler", raises=AttributeError, strict=True)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_whole_graph_compiles_with_symbolic_sizes():
    def loss(scores, ids):
        return F.cross_entropy(scores.index_put((ids,), scores[0]), ids) + scores[ids].gather(1, ids[:, None]).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (3, 4):
        results = [with_gradients(run(data("cpu", size, 5), torch.arange(size))) for run in (compiled, loss)]
        torch.testing.assert_close(*results)


def test_what_fx_generates_is_guarded():
    traced = torch.fx.symbolic_trace(lambda table, ids: torch.gather(table, 0, ids))
    with pytest.raises(safeops.BadIndexError):
        traced(torch.ones(2), IDS)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_scripted_detector():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),))
    options = {"min_size": 32, "max_size": 32, "box_score_thresh": 0.0, "rpn_anchor_generator": anchors}
    detector, images = torchvision.models.detection.FasterRCNN(backbone, 3, **options).eval(), [torch.rand(3, 32, 32)]
    with torch.no_grad():
        scripted, eager = torch.jit.script(detector)(images)[1], detector(images)
        safeops.disable()
        expected = detector(images)
    assert len(expected[0]["boxes"]) > 0
    torch.testing.assert_close([scripted, eager], [expected] * 2)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_functions_pickle_and_copy_as_themselves_with_no_mention_of_safeops(protocol):
    for function in (torch.gather, torch.Tensor.scatter_, F.one_hot, F.cross_entropy, early_gather, early_one_hot):
        stored = pickle.dumps(function, protocol)
        assert pickle.loads(stored) is copy.copy(function) is copy.deepcopy(function) is function
        assert b"safeops" not in stored
    assert pickle.loads(pickle.dumps(IDS.take, protocol))(IDS).tolist() == [1, 2, 0]
    assert (torch.gather.__name__, torch.gather.__doc__) == ("gather", early_gather.__doc__)


@pytest.mark.parametrize(
    "call",
    [
        lambda t, i: torch.gather(input=t, dim=0, index=i),
        lambda t, i: t.gather(index=i, axis=0),
        lambda t, i: torch.index_select(t.detach(), 0, index=i, out=torch.empty(0, device=t.device)),
        lambda t, i: t.scatter(0, value=2.0, index=i),
        lambda t, i: t.index_add(0, i, source=t[:2], alpha=2),
        lambda t, i: torch.index_put(t, values=t[:2], accumulate=True, indices=[i]),
        lambda t, i: torch.embedding(indices=i, weight=t[:, None]),
        lambda t, i: F.one_hot(num_classes=3, input=i),
        lambda t, i: torch._C._nn.cross_entropy_loss(t.expand(2, 3), i - 1, ignore_index=-1) + t.take(index=i),
    ],
)
def test_keyword_arguments(place, call):
    with safeops.guard(mode="off"):
        expected = with_gradients(call(data(place, 3), at(place, 2)))
    torch.testing.assert_close(with_gradients(call(data(place, 3), at(place, 2))), expected)
    with pytest.raises(safeops.BadIndexError):
        call(data(place, 3), at(place, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: torch.gather(t, 0),
        lambda t: t.gather(0, [1]),
        lambda t: t.gather(0, IDS, index=IDS),
        lambda t: t.index_put_((IDS,), 1.0),
        lambda t: t.index_put_(([0],), t[0]),
    ],
)
def test_a_call_with_the_wrong_types_gets_torchs_own_error(call):
    with pytest.raises(TypeError):
        call(torch.ones(3))


def test_a_subclass_sees_one_call_of_the_function_it_knows_and_is_checked():
    seen = []

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    table = torch.ones(3).as_subclass(Tagged)
    assert {type(torch.gather(table, 0, IDS)), type(table.take(IDS))} == {Tagged}
    table[IDS] = 2.0
    assert seen == [torch.gather, torch.Tensor.take, torch.Tensor.__setitem__]
    assert seen[0] in {early_gather: "a table made before safeops was enabled"}
    for bad in (lambda: torch.gather(table, 0, IDS + 1), lambda: table.__setitem__(IDS + 1, 0.0)):
        with pytest.raises(safeops.BadIndexError):
            bad()


def test_tensors_that_cannot_be_read_pass_through():
    sparse = torch.eye(3).to_sparse()
    assert torch.equal(sparse.index_select(0, IDS).to_dense(), torch.eye(3)[IDS])
    assert torch.ones(3, device="meta").gather(0, IDS.to("meta")).shape == (3,)
    jacobian = torch.autograd.functional.jacobian(lambda x: x.gather(0, IDS), torch.ones(3), vectorize=True)
    assert torch.equal(jacobian, torch.eye(3)[IDS])


@each_form
def test_valid_calls_give_the_same_bits(form):
    with safeops.guard(mode="off"):
        expected = with_gradients(CALLS[form].run("cpu", 1))
    torch.testing.assert_close(with_gradients(CALLS[form].run("cpu", 1)), expected, rtol=0, atol=0)


def test_another_librarys_patches_survive_before_or_after_ours(tmp_path):
    script = """
        import torch

        seen = []

        def patch(owner, name, label):
            original = getattr(owner, name)
            setattr(owner, name, lambda *args: seen.append(label) or original(*args))

        def patch_all(label):
            for owner, name in ((torch, "gather"), (torch.Tensor, "take"), (torch.Tensor, "__setitem__")):
                patch(owner, name, label)

        def calls(index):
            table, index = torch.ones(3), torch.tensor([index])
            for call, *args in [(torch.gather, table, 0, index), (table.take, index), (table.__setitem__, index, 0)]:
                try:
                    call(*args)
                except (IndexError, RuntimeError) as error:
                    seen.append("safeops" if isinstance(error, safeops.SafeOpsError) else "torch")
            print(*sorted(set(seen)), len(seen) if index < 3 else "")
            seen.clear()

        patch_all("before")
        import safeops.auto
        patch_all("after")
        calls(1)
        calls(3)
        safeops.disable()
        calls(1)
        calls(3)
        """
    lines = [line.strip() for line in output_of(run_script(tmp_path, script)).splitlines()]
    assert lines == ["after before 6", "after before safeops", "after before 6", "after before torch"]


def test_the_coverage_is_as_the_docs_say():
    safeops.disable()
    found = {mode: {op: coverage.guarded(op, mode) for op in catalog.OPS} for mode in coverage.MODES}
    unguarded = {mode: {op for op, answer in found[mode].items() if answer is False} for mode in found}
    present = {op for op, answer in found["eager"].items() if answer is not None}
    assert set(catalog.OPS) - present - {"scatter_reduce", "_grouped_mm"} == {
        "gather_nd",
        "multiclass_nms",
        "matrix_nms",
    }
    sparse = set() if hasattr(getattr(torch, "library", None), "get_kernel") else set(coverage.SPARSE)
    if WRAPS:
        assert unguarded == {"eager": {"index", "pack_padded_sequence", *sparse}, "graph": present - {"schedule"}}
    else:
        # A trace drops an assert, and holds the `nms` that `batched_nms` calls.
        assert unguarded == {"eager": sparse, "graph": {"_assert_async", "batched_nms", *sparse}}


@needs_dispatcher
@pytest.mark.parametrize(
    "call",
    [
        lambda t, i: t[i],
        lambda t, i: early_gather(t, 0, i),
        lambda t, i: torch.ops.aten.take(t, i),
        torch.jit.CompilationUnit("def f(t, i):\n  return t[i]\n").f,
    ],
    ids=["t[i]", "early import", "torch.ops", "TorchScript"],
)
def test_calls_that_only_the_dispatcher_sees(call):
    with contextlib.suppress(RuntimeError):  # TorchScript rewraps any error
        call(torch.ones(3), IDS + 1)
    if [event.kind for event in safeops.events()] != ["fault"]:
        raise IndexError("safeops did not see it")


@pytest.mark.skipif(WRAPS, reason="no Python kernels here, and stock torch 1.11 frees such a weight at any collection")
def test_a_weight_that_is_collected_during_a_guarded_call_stays_valid(tmp_path):
    script = """
        import gc, torch, safeops.auto

        table, ids = torch.ones(3), torch.tensor([1])
        table.take(ids)
        for allocations in range(1, 40):
            gc.collect(0)
            gc.set_threshold(1000)
            garbage = [torch.nn.Parameter(torch.ones(3))]
            garbage.append(garbage)
            accumulator = (garbage[0] + 1).grad_fn.next_functions[0][0]
            del garbage
            gc.set_threshold(gc.get_count()[0] + allocations)
            table.take(ids)
            assert accumulator.variable.tolist() == [1, 1, 1]
        """
    output_of(run_script(tmp_path, script, PYTHONMALLOC="debug"))
