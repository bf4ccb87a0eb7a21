"""Which faults wait for the vote, and which raise at once because no vote would follow."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import safeops
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, batch, loss_of, skips, state_of, step
from tests.process import output_of, run_script


@pytest.fixture
def trained(place):
    safeops.enable(mode="skip")
    model = Net().to(place)
    optimizer = adam(model)
    step(model, optimizer, batch(0, device=place))
    return model, optimizer


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fault", ["id", "label"])
def test_a_fault_without_gradients_raises_at_once(trained, place, context, fault):
    model, _ = trained
    model(*batch(1, device=place)[:2])  # a training pass that awaits its backward pass changes nothing
    with context(), pytest.raises(safeops.BadIndexError):
        loss_of(model, batch(1, fault, place))


@pytest.mark.parametrize("fault", ["id", "label"])
def test_evaluation_with_gradients_left_on_raises_at_once(trained, place, fault):
    model, optimizer = trained
    with pytest.raises(safeops.BadIndexError, match="in eval mode"):
        loss_of(model.eval(), batch(1, fault, place))
    step(model.train(), optimizer, batch(1, fault, place))
    assert skips() == 1


def test_a_model_that_is_trained_in_eval_mode_still_skips(trained, place):
    model, optimizer = trained
    step(model.eval(), optimizer, batch(1, device=place))
    step(model, optimizer, batch(2, "id", place))
    assert skips() == 1


def test_a_fault_in_a_data_loader_raises_since_it_may_be_a_later_step_s(trained):
    loader = torch.utils.data.DataLoader([5], collate_fn=lambda labels: F.one_hot(torch.tensor(labels), 3))
    with pytest.raises(safeops.BadIndexError, match="later step"):
        list(loader)


class Assigning(Net):
    def forward(self, ids, noise):
        with torch.no_grad():
            targets = F.one_hot(ids, 10)
        return super().forward(targets.argmax(1), noise)


def checkpointed(model, reentrant=True):
    return lambda ids, noise: checkpoint(model, ids, noise.requires_grad_(), use_reentrant=reentrant)


@pytest.mark.parametrize(
    ("kind", "call"),
    [(Assigning, lambda model: model), (Net, checkpointed), (Net, lambda model: checkpointed(model, False))],
    ids=["no_grad in a model", "reentrant checkpoint", "checkpoint"],
)
def test_a_part_of_the_training_pass_without_gradients_waits_too(place, kind, call):
    def train(plan):
        model = kind().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            step(call(model), optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {1: "id"}, steps=3)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_in_an_evaluation_raises_at_once(trained, place):
    with torch.no_grad(), pytest.raises(safeops.BadIndexError):
        checkpointed(trained[0])(*batch(1, "id", place)[:2])


def test_a_process_without_an_optimizer_raises_at_once(tmp_path):
    source = """
        import safeops.auto, safeops, torch
        try:
            torch.nn.Embedding(3, 2)(torch.tensor([3]))
        except safeops.BadIndexError as error:
            print(error)
    """
    assert "has no torch.optim optimizer" in output_of(run_script(tmp_path, source, SAFEOPS_MODE="skip"))
