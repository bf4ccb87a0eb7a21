"""torch's compilers, transforms and tensor types work with safeops on, and give what they gave without it."""

import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torchvision.ops import batched_nms

import safeops
from tests.process import output_of, run_script

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IDS, LABELS = torch.tensor([[1, 4], [0, 4], [2, 3]]), torch.tensor([2, 0, 1])
BAD_IDS = IDS + 1


class Model(torch.nn.Module):
    """A little of each family of guarded ops."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3)

    def forward(self, ids, labels):
        scores = self.head(self.table(ids).sum(1))
        marked = scores.index_put((labels, labels), scores[0]) * F.one_hot(labels, 3)
        return F.cross_entropy(scores, labels) + marked[labels].sum() + scores.gather(1, labels[:, None]).sum()


def trained(model, run=None):
    loss = (model if run is None else run)(IDS, LABELS)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return trained(model)


def inference(model):
    with torch.inference_mode():
        return model(IDS, LABELS)


def per_sample_gradients(model):
    def loss(weights, ids, labels):
        return torch.func.functional_call(model, weights, (ids, labels))

    batches = torch.stack([IDS, IDS.flip(0)]), LABELS
    return torch.func.vmap(torch.func.grad(loss), (None, 0, None))(dict(model.named_parameters()), *batches)


def sparse(model):
    table = torch.nn.Embedding.from_pretrained(model.table.weight.detach(), freeze=False, sparse=True)
    table(IDS).sum().backward()
    return table.weight.grad.coalesce().index_select(0, LABELS).to_dense()


def second_order(model):
    (gradient,) = torch.autograd.grad(model(IDS, LABELS), model.table.weight, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), model.head.weight)


def flops(model):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        result = trained(model)
    return result, counter.get_total_flops()


def saved_script(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return trained(torch.jit.load(io.BytesIO(file.getvalue())))


USES = {
    "jit.script": saved_script,
    "jit.trace": lambda model: trained(model, torch.jit.trace(model, (IDS.flip(0), LABELS.flip(0)))),
    "export": lambda model: torch.export.export(model, (IDS, LABELS)).run_decompositions().module()(IDS, LABELS),
    "fx": lambda model: trained(model, torch.fx.symbolic_trace(model)),
    "vmap and grad": per_sample_gradients,
    "jvp": lambda model: torch.func.jvp(lambda w: F.cross_entropy(w[LABELS], LABELS), (torch.eye(3),), (torch.eye(3),)),
    "functionalize": lambda model: torch.func.functionalize(model)(IDS, LABELS).detach(),
    "second order": second_order,
    "autocast": autocast,
    "checkpoint": lambda model: trained(model, lambda *batch: checkpoint(model, *batch, use_reentrant=False)),
    "inference_mode": inference,
    "meta": lambda model: tuple(model.to("meta")(IDS.to("meta"), LABELS.to("meta")).shape),
    "sparse": sparse,
    "dispatch mode": flops,
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_torch_gives_the_same_bits(use):
    expected = USES[use](Model())
    for mode in ("raise", "defer"):
        safeops.enable(mode=mode)
        torch.testing.assert_close(USES[use](Model()), expected, rtol=0, atol=0)
        safeops.check()
    assert safeops.events() == []


@torch.compiler.disable(recursive=False)
def eagerly(table, rows):
    return table.index_add(0, rows, table) + F.one_hot(rows, 3).sum()


def broken_graph(table, rows):
    return eagerly(table[rows >= 0] * 2, rows) + 1


@pytest.mark.thorough
def test_traced_graphs_and_graph_breaks_are_those_of_a_process_without_safeops(tmp_path):
    script = """
        import safeops.auto, torch
        from torch.fx.experimental.proxy_tensor import make_fx
        from tests.backends.torch.test_unchanged import IDS, LABELS, Model, broken_graph

        rows = torch.export.Dim.AUTO
        exported = torch.export.export(Model(), (IDS, LABELS), dynamic_shapes=({0: rows}, {0: rows}))
        print(exported.graph, exported.range_constraints, exported.run_decompositions().graph)
        print(exported.run_decompositions({}).graph)
        print(make_fx(Model(), _error_on_data_dependent_ops=False)(IDS, LABELS).graph)
        print([node.kind() for node in torch.jit.trace(Model(), (IDS, LABELS)).inlined_graph.nodes()])
        print(torch.compile(lambda x: torch.nn.functional.one_hot(x, 3), backend="aot_eager", dynamic=True)(LABELS))
        print(torch.compile(broken_graph, backend="eager")(torch.ones(3), LABELS))
        counters = torch._dynamo.utils.counters
        print(counters["frames"], sum(counters["graph_break"].values()))
        """
    stock, guarded = (output_of(run_script(tmp_path, script, SAFEOPS_MODE=mode)) for mode in ("off", "raise"))
    assert "cross_entropy_loss" in stock
    assert guarded == stock


def test_inductor_compiles_one_whole_graph_and_toggling_recompiles_nothing():
    model, counter = Model(), CompileCounterWithBackend("inductor")
    expected = trained(model)
    safeops.enable()
    compiled = torch.compile(safeops.safe_loss(model, labels="labels", num_classes=3), fullgraph=True, backend=counter)
    for toggle in (safeops.enable, safeops.disable, lambda: safeops.enable(mode="defer")):
        toggle()
        torch.testing.assert_close(trained(model, compiled), expected)
    assert counter.frame_count == 1


def test_ops_that_run_eagerly_at_a_graph_break_are_checked():
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        torch.compile(broken_graph, backend="eager")(torch.ones(3), LABELS + 1)


def test_a_with_block_inside_compiled_code_breaks_no_graph():
    @torch.compile(fullgraph=True, backend="eager")
    def lookup(table):
        with safeops.guard(mode="defer"):
            return safeops.guard(torch.gather)(table, 0, LABELS)

    assert lookup(torch.arange(3.0)).tolist() == [2, 0, 1]


def test_decorators_around_a_compiled_function_check_its_inputs_and_result():
    def loss(scores, labels):
        return F.cross_entropy(scores.log(), labels)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    checked, scores = safeops.safe_loss(compiled, labels="labels", num_classes=3), torch.ones(3, 3)
    assert checked(scores, LABELS) == safeops.guard(compiled)(scores, LABELS) == loss(scores, LABELS)
    with pytest.raises(safeops.BadIndexError, match=r"safe_loss: label 3 at labels\[0\]"):
        checked(scores, LABELS + 1)
    with pytest.raises(safeops.BadValueError, match="result is not finite"):
        checked(-scores, LABELS)


def test_a_decorated_layer_keeps_its_parameters_and_can_be_saved_and_scripted():
    model = safeops.safe_loss(Model(), labels="labels", num_classes=3)
    again = pickle.loads(pickle.dumps(model))
    assert list(again.state_dict()) == list(Model().state_dict())
    torch.testing.assert_close(trained(again), trained(Model()))
    with pytest.raises(safeops.BadIndexError, match="safe_loss"):
        again(IDS, LABELS + 1)
    assert torch.jit.script(decorated)(torch.arange(3.0), LABELS).tolist() == [2, 0, 1]


@safeops.guard
def decorated(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table[rows]


def test_a_scripted_torchvision_detector():
    safeops.enable()
    torch.manual_seed(0)
    options = {"weights_backbone": None, "min_size": 64, "max_size": 64, "box_score_thresh": 0, "num_classes": 3}
    detector = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(**options).eval()
    images = [torch.rand(3, 64, 64)]
    with torch.no_grad():
        scripted = torch.jit.script(detector)(images)[1]
        safeops.disable()
        expected = detector(images)
    assert len(expected[0]["boxes"]) > 0
    torch.testing.assert_close(scripted, expected)


def test_subclasses_stay_subclasses_and_are_checked():
    class Tagged(torch.Tensor):
        pass

    safeops.enable()
    table = torch.ones(5, 3).as_subclass(Tagged)
    assert {type(table[IDS]), type(F.cross_entropy(table[:3], LABELS))} == {Tagged}
    with pytest.raises(safeops.BadIndexError):
        table[BAD_IDS] = 0.0


def test_torchs_functions_still_pickle_as_themselves():
    safeops.enable()
    for function in (torch.gather, F.cross_entropy, F.embedding, F.one_hot, batched_nms, torch.Tensor.scatter_):
        assert pickle.loads(pickle.dumps(function)) == function


def test_another_librarys_patch_outlives_disable(monkeypatch):
    calls = []
    safeops.enable()
    ours = torchvision.ops.boxes._batched_nms_coordinate_trick
    monkeypatch.setattr(torchvision.ops.boxes, ours.__name__, lambda *args: calls.append(1) or ours(*args))
    safeops.disable()
    assert batched_nms(torch.ones(1, 4), torch.ones(1), torch.ones(1), 0.5).tolist() == [0]
    assert calls == [1]


def test_toggling_while_other_threads_run():
    model, stop, results = Model(), threading.Event(), []
    expected = trained(model)

    def work():
        while not stop.is_set():
            try:
                results.append(trained(model))
            except Exception as error:
                results.append(error)

    safeops.enable()
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    while len(results) < 150:
        safeops.disable()
        safeops.enable(mode=("raise", "defer")[len(results) % 2])
    stop.set()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [expected] * len(results))


@pytest.mark.thorough
def test_workers_dtensor_and_an_earlier_patch_in_a_process_of_their_own(tmp_path):
    script = """
        import torch

        seen = []
        original = torch.optim.lr_scheduler.OneCycleLR.get_lr
        torch.optim.lr_scheduler.OneCycleLR.get_lr = lambda self: seen.append(1) or original(self)

        import safeops.auto

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 3

            def __getitem__(self, row):
                return torch.arange(2.0)[torch.tensor([row])]

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                loader = iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method))
                print(next(loader).item(), next(loader).item())
                try:
                    next(loader)
                except safeops.BadIndexError as error:
                    print("index 2 at indices[0][0]" in str(error))

            from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
            mesh = init_device_mesh("cpu", (1,))
            table = distribute_tensor(torch.eye(3), mesh)
            ids = distribute_tensor(torch.tensor([2, 0]), mesh, [Shard(0)])
            lookup = safeops.safe_loss(lambda table, ids: torch.nn.functional.embedding(ids, table))
            print(lookup(table, ids).full_tensor().tolist())
            torch.distributed.destroy_process_group()

            safeops.disable()
            torch.optim.lr_scheduler.OneCycleLR(torch.optim.SGD([torch.ones(1, requires_grad=True)]), 0.1, 5)
            print(seen)
        """
    lines = output_of(run_script(tmp_path, script, SAFEOPS_MODE="defer", GLOO_SOCKET_IFNAME="lo")).splitlines()
    assert lines == ["0.0 1.0", "True"] * 2 + ["[[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]", "[1]"]
