"""The checks inside what Inductor compiles."""

import contextlib
import io
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.compiled.models import LOOKUP, LOSS, Tagger, batch, checks_in, graphs_and_breaks
from tests.backends.torch.skip.training import assert_same, skips, state_of

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


def gradients(model, run, data):
    model.zero_grad()
    loss = run(*data)
    loss.backward()
    return [loss, *(weight.grad for weight in model.parameters())]


def test_one_graph_serves_every_mode_and_length_and_names_what_is_bad():
    model = Tagger()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    safeops.enable()
    for mode in ("raise", "async", "defer", "debug"):
        safeops.enable(mode=mode)
        for length in (4, 7):
            data = batch(length=length)
            torch.testing.assert_close(gradients(model, compiled, data), gradients(model, model, data))
        for data, text, where, module in (
            (batch(id=-1), r"embedding: id -1 at input\[1\] is outside \[0, 10\)", LOOKUP, "tables.0"),
            (batch(length=9), r"embedding: id 8 at input\[8\] is outside \[0, 8\)", LOOKUP, "places"),
            (batch(label=3), r"cross_entropy: label 3 at target\[1\] is outside \[0, 3\)", LOSS, None),
        ):
            with pytest.raises(safeops.BadIndexError, match=f"(?s){text}.*TORCH_COMPILE_DISABLE=1") as caught:
                compiled(*data).backward()
                safeops.check()
            assert caught.value.where.endswith(where) and caught.value.module == module
        compiled(*batch(label=-100))
    for off in (
        safeops.disable,
        lambda: safeops.enable(disable="compiled"),
        lambda: safeops.enable(disable="embedding"),
    ):
        off()
        with pytest.raises(RuntimeError, match=r"kernel, .* index out of bounds"):
            compiled(*batch(id=10))
    assert graphs_and_breaks() == (1, 0)


def test_a_fractional_pool_with_a_negative_window_is_refused_before_the_kernel_that_it_compiles_to():
    pooled = torch.compile(lambda images: F.fractional_max_pool2d(images, -1, 2), fullgraph=True)
    images = torch.ones(1, 1, 4, 4)
    with pytest.raises(safeops.BadValueError, match=r"size -1 at kernel_size\[0\] is not 1 or more") as caught:
        safeops.guard(mode="defer")(lambda: pooled(images))()
    assert "test_checks.py:" in caught.value.where
    with pytest.raises(RuntimeError, match="index out of bounds"):
        pooled(images)


def test_skip_ends_as_if_the_bad_steps_were_not_there():
    def train(batches):
        model = Tagger()
        compiled, optimizer = torch.compile(model, fullgraph=True, dynamic=True), torch.optim.AdamW(model.parameters())
        for data in batches:
            gradients(model, compiled, data)
            optimizer.step()
        with pytest.raises(safeops.BadIndexError, match="eval mode"):
            compiled.eval()(*batch(id=10))
        return state_of(model, optimizer)

    safeops.enable(mode="skip")
    assert_same(train([batch(id=10), batch(), batch(label=-1), batch(id=3)]), train([batch(), batch(id=3)]))
    assert skips() == 2


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
def test_on_a_device_only_the_portable_raise_waits(request, simulate, mode):
    safeops.enable(mode=mode, disable="ascend-index-put")
    model, simulator = Tagger().to("npu"), simulate()
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(*(gradients(model, run, batch("npu")) for run in (compiled, model)))
    good, bad, syncs = batch("npu"), batch("npu", id=10), simulator.syncs
    gradients(model, compiled, good)
    assert simulator.syncs - syncs == 2 * (mode == "raise" and not request.config.getoption("native"))
    with pytest.raises(safeops.BadIndexError, match="id 10") as caught:
        gradients(model, compiled, bad)[0].item()
        assert mode == "defer"
        safeops.check()
    assert (caught.value.where.endswith(LOOKUP), caught.value.module) == (True, "tables.0")
    assert compiled(*good).isfinite().item()


def test_a_decoding_loop_that_overruns_its_cache_names_the_position_and_goes_on():
    @torch.compile(fullgraph=True)
    def decode(caches, position, key):
        for cache in caches:
            cache.index_copy_(1, position.view(-1), key)
        return sum(cache.sum() for cache in caches)

    safeops.enable()
    caches, key, totals = [torch.zeros(1, 3) for _ in range(4)], torch.ones(1, 1), []
    for position in (0, 1, 2, 3, 1):
        try:
            totals.append(decode(caches, torch.tensor([position]), key * (position + 1)).item())
        except safeops.BadIndexError as error:
            totals.append((error.op, error.value, error.valid))
    assert totals == [4, 12, 24, ("index_copy", 3, (0, 3)), 24]
    assert len(checks_in(decode.__wrapped__, caches, torch.tensor([0]), key)) == 1


@pytest.mark.parametrize(
    ("index", "checks"),
    [
        (lambda x, i: torch.arange(5), 0),
        (lambda x, i: torch.arange(3)[1:] + 2, 0),
        (lambda x, i: i % 5, 0),
        (lambda x, i: i.clamp(0, 4), 0),
        (lambda x, i: x.argmax(0), 0),
        (lambda x, i: x.topk(2, 0).indices[:, 0], 0),
        (lambda x, i: x[:, 0].argsort(), 0),
        (lambda x, i: (torch.arange(5) - 4).abs(), 0),
        (lambda x, i: (9 - torch.arange(10)) // 2, 0),
        (lambda x, i: (torch.arange(5) - 5).abs(), 1),
        (lambda x, i: (10 - torch.arange(10)) // 2, 1),
        (lambda x, i: -torch.arange(2), 1),
        (lambda x, i: torch.arange(6), 1),
        (lambda x, i: torch.arange(3) + 3, 1),
        (lambda x, i: torch.arange(3) - 1, 1),
        (lambda x, i: torch.arange(3) + i[0], 1),
        (lambda x, i: i % -5, 1),
        (lambda x, i: i.clamp(max=4), 1),
        (lambda x, i: i.clamp(0, 5), 1),
        (lambda x, i: x.argmax(1), 1),
        (lambda x, i: x.argmax()[None], 1),
    ],
)
def test_an_index_that_is_in_range_by_construction_is_not_checked(index, checks):
    safeops.enable()
    table = torch.rand(5, 7, requires_grad=True)
    assert len(checks_in(lambda x, i: x.index_select(0, index(x, i)), table, torch.tensor([0, 1]))) == checks


def test_a_random_op_is_checked_although_inductor_breaks_those_up_by_another_table():
    safeops.enable()
    assert len(checks_in(lambda std: torch.normal(0.0, std), torch.ones(2))) == 1


def test_a_subgraph_is_checked():
    safeops.enable()
    table, ids = torch.rand(16, requires_grad=True), torch.arange(16)
    assert len(checks_in(lambda x, i: checkpoint(lambda y: y[i].sin(), x, use_reentrant=False), table, ids)) == 1


def test_a_size_that_only_the_data_gives_is_checked_and_needs_no_guard(said):
    safeops.enable()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = checks_in(lambda x, i: x[x > 0].gather(0, i[i > 0]), torch.rand(5), torch.tensor([0, 1]))
    assert len(found) == 1 and not said()


def test_a_valid_program_whose_index_the_compiler_computes_is_unchanged():
    def spread(tokens, ends, bonus):
        return tokens + bonus[torch.searchsorted(ends[1:], torch.arange(tokens.shape[0]), right=True)]

    safeops.enable()
    result = torch.compile(spread, dynamic=True)(torch.zeros(7), torch.tensor([0, 2, 5, 7]), torch.tensor([1.0, 2, 3]))
    assert result.tolist() == [1, 1, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_nothing_of_ours(strict):
    safeops.enable()
    model = safeops.safe_loss(Tagger(), labels="labels", num_classes=3)
    program = torch.export.export(model, batch(), strict=strict).run_decompositions()
    assert all("safeops" not in f"{node.target}{node.meta.get('custom')}" for node in program.graph.nodes)


@pytest.mark.slow
def test_aotinductor_holds_nothing_of_ours():
    safeops.enable()
    package = io.BytesIO()
    torch._inductor.aoti_compile_and_package(torch.export.export(Tagger(), batch()), package_path=package)
    with zipfile.ZipFile(package) as archive:
        assert not any(b"safeops::" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(("options", "times"), [({}, 1), ({"disable": "compiled"}, 0), ({"mode": "off"}, 0)])
def test_another_compiler_is_said_to_be_unguarded_once(said, options, times):
    def vendor(graph, inputs):
        return graph

    safeops.enable(**options)
    for backend in (vendor, "eager"):
        for function in (torch.sin, torch.cos):
            torch.compile(function, backend=backend)(torch.ones(2))
    assert ["'vendor'" in message for message in said()] == [True] * times


@pytest.mark.portable
def test_code_that_will_be_captured_leaves_no_tensor_waiting(simulate):
    safeops.enable(mode="defer")
    table, ids = torch.ones(3, 2, device="npu"), torch.tensor([0, 3], device="npu")
    for options, waiting in (({}, 1), ({"mode": "reduce-overhead"}, 0)):
        (point,) = checks_in(F.embedding, ids, table, **options)
        assert torch.ops.safeops.checked(ids, None, 0, 3, point).max() < 3
        assert len(state.unread) == waiting
        with pytest.raises(safeops.BadIndexError):
            safeops.check()


def test_the_setting_leaves_the_graph_as_it_is():
    for scope, count in ((safeops.guard(), 1), (safeops.guard(disable="compiled"), 0), (contextlib.nullcontext(), 1)):
        with scope:
            assert len(checks_in(F.embedding, torch.tensor([0]), torch.ones(2, 2))) == count
        safeops.disable()
