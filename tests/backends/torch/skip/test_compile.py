"""torch.compile and the wrapper around each optimizer's step."""

import pytest
import torch
from torch._dynamo.utils import counters

import safeops
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, batch, loss_of, state_of
from tests.process import output_of, run_script


def compiled_training(plan):
    torch._dynamo.reset()
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for seed, fault in plan:
        optimizer.zero_grad()
        loss_of(model, batch(seed, fault)).backward()
        update()
    return state_of(model, optimizer)


def test_a_compiled_optimizer_drops_bad_steps():
    assert_drops_exactly(compiled_training, {2: "id", 3: "nan"})


def test_a_whole_compiled_step_with_a_scaler_and_two_optimizers_drops_bad_steps():
    def train(plan):
        torch._dynamo.reset()
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizers = [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in (model.table, model.head)]
        criterion = torch.compiler.disable(safeops.safe_loss(torch.nn.CrossEntropyLoss()))

        @torch.compile(backend="eager")
        def step(ids, noise, labels):
            model.zero_grad()
            scaler.scale(criterion(model(ids, noise), labels)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

        for seed, fault in plan:
            step(*batch(seed, fault))
        return state_of(model, scaler, *optimizers)

    assert_drops_exactly(train, {0: "nan", 3: "label"})


class Averaging(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(3))

    def forward(self, ids, noise):
        scores = super().forward(ids, noise)
        self.average = 0.9 * self.average + scores.detach().mean(0)  # a new tensor, where the norm writes in place
        return scores


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_buffers_are_restored_in_a_model_that_reuses_the_graph_of_another(backend):
    loss = torch.compile(lambda model, ids, noise, labels: model(ids, noise).square().sum(), backend=backend)

    def train(plan):
        loss(Averaging(), *batch(0)).backward()
        counters.clear()
        model = Averaging()
        optimizer = adam(model)
        for seed, fault in plan:
            optimizer.zero_grad()
            loss(model, *batch(seed, fault)).backward()
            optimizer.step()
        assert not counters["stats"]["unique_graphs"]
        return state_of(model, optimizer)

    torch._dynamo.reset()
    assert_drops_exactly(train, {0: "id", 3: "nan"})


def test_a_compiled_optimizer_raises_the_fault_that_defer_left_waiting():
    safeops.enable(mode="defer")
    model = Net()
    optimizer = adam(model)
    model(*batch(0, "id")[:2]).sum().backward()
    with pytest.raises(safeops.BadIndexError):
        torch.compile(optimizer.step, backend="eager")()
    assert not optimizer.state


@pytest.mark.portable
def test_raise_mode_adds_no_graph_and_no_break_and_skip_keeps_the_graphs(tmp_path):
    source = """
        import torch, safeops
        from torch._dynamo.utils import counters

        def compile_and_count():
            torch._dynamo.reset()
            counters.clear()
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
            optimizer = torch.optim.Adam(model.parameters())
            forward = torch.compile(model, backend="eager", fullgraph=True)
            update = torch.compile(lambda: optimizer.step(), backend="eager")
            for _ in range(3):
                forward(torch.randn(3, 2)).sum().backward()
                update()
            print(counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"], len(counters["graph_break"]))

        compile_and_count()
        for mode in ("raise", "skip"):
            safeops.enable(mode=mode)
            compile_and_count()
    """
    process = run_script(tmp_path, source)
    stock, raising, skipping = (line.split() for line in output_of(process).splitlines())
    assert raising == stock
    assert skipping[:2] == stock[:2]
    assert "global hooks" not in process.stderr
