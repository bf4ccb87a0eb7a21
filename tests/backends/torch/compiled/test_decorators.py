"""`safe_loss` and `guard` inside and around compiled code."""

import math

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.backends.torch.compiled.models import Tagger, batch, graphs_and_breaks
from tests.backends.torch.skip.training import assert_same, skips, state_of

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


class Scorer(torch.nn.Linear):
    def forward(self, features, labels):
        return F.cross_entropy(super().forward(features), labels)


def test_a_decorated_model_that_is_compiled_later_keeps_all_its_checks_with_no_enable():
    model = safeops.safe_loss(Tagger(), labels="labels", num_classes=3)
    compiled = torch.compile(model, fullgraph=True)
    compiled(*batch()).backward()
    with pytest.raises(safeops.BadIndexError, match=r"safe_loss: label 3 at labels\[1\]"):
        compiled(*batch(label=3))
    with pytest.raises(safeops.BadIndexError, match="embedding: id 10") as caught:
        compiled(*batch(id=10))
    assert caught.value.module == "tables.0"
    model.head.bias.data[0] = math.nan
    with pytest.raises(safeops.BadValueError, match="NaN at result"):
        compiled(*batch())
    assert graphs_and_breaks() == (1, 0)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_its_own_mode_holds_there(backend):
    def train(batches):
        torch.manual_seed(0)
        model = safeops.safe_loss(Scorer(4, 2), labels="labels", num_classes=2, mode="skip")
        compiled, optimizer = torch.compile(model, fullgraph=True, backend=backend), torch.optim.SGD(model.parameters())
        for value, label in batches:
            optimizer.zero_grad()
            compiled(torch.full([2, 4], value), torch.tensor([0, label])).backward()
            optimizer.step()
        return state_of(model)

    assert_same(train([(1.0, 1), (math.nan, 1), (1.0, 2), (2.0, 0)]), train([(1.0, 1), (2.0, 0)]))
    assert skips() == 2
    assert [event.kind for event in safeops.events() if "features[0, 0]" in event.message] == ["fault", "skip"]


def test_callables_and_dynamic_sizes_add_no_graph():
    @safeops.safe_loss(labels=lambda target: target["classes"], num_classes=lambda scores: scores.shape[1], ignore=-1)
    def loss(scores, target):
        return {"total": scores.sum() + target["classes"].sum(), "count": 3}

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, classes in ((2, 3), (4, 5)):
        compiled(torch.ones(rows, classes), {"classes": torch.full([rows], -1)})
        with pytest.raises(safeops.BadIndexError, match=rf"outside \[0, {classes}\) and is not the ignored -1"):
            compiled(torch.ones(rows, classes), {"classes": torch.full([rows], classes)})
    assert graphs_and_breaks() == (1, 0)


def test_a_graph_break_inside_keeps_the_checks_around_it():
    @safeops.safe_loss
    def loss(values):
        torch._dynamo.graph_break()
        return values.log().sum()

    compiled = torch.compile(lambda values: loss(values * 2), backend="aot_eager")
    assert compiled(torch.full([2], 0.5)) == 0
    for value, place in ((math.nan, r"values\[0\]"), (-1.0, "result")):
        with pytest.raises(safeops.BadValueError, match=f"NaN at {place}"):
            compiled(torch.full([2], value))


def test_around_a_compiled_module_labels_are_found_by_position_and_a_wrong_name_is_refused():
    def compiled():
        return torch.compile(Scorer(4, 2), backend="eager")

    with pytest.raises(safeops.BadIndexError, match="safe_loss: label 99"):
        safeops.safe_loss(compiled(), labels="labels", num_classes=2)(torch.ones(2, 4), torch.tensor([0, 99]))
    with pytest.raises(safeops.ConfigError, match="It has: features, labels"):
        safeops.safe_loss(compiled(), labels="no_such_parameter", num_classes=2)


def test_a_with_block_inside_compiled_code_is_said_to_do_nothing(said):
    def block(values):
        with safeops.guard(mode="defer"):
            return values + 1

    safeops.enable()
    torch.compile(block, fullgraph=True, backend="eager")(torch.ones(1))
    assert ["does nothing inside compiled code" in message for message in said()] == [True]


def test_another_compiler_gets_a_graph_with_nothing_of_ours_and_the_log_says_so(said):
    def vendor(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    targets, model = [], safeops.safe_loss(Scorer(4, 2), labels="labels", num_classes=2)
    compiled = torch.compile(lambda *inputs: model(*inputs) * 2, fullgraph=True, backend=vendor)
    compiled(torch.ones(2, 4), torch.tensor([0, 1]))
    assert any("cross_entropy" in target for target in targets)
    assert not any("safeops" in target for target in targets)
    assert ["check nothing inside code that 'vendor' compiles" in message for message in said()] == [True]
