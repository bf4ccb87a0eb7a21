"""Where a refused NaN or infinity came from: a weight, or with tracing the op that made it."""

import contextlib
import gc
import inspect
import math
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import safeops
from safeops._backends.torch import internals
from safeops._causes.nan import lineage
from safeops._training import steps
from tests.process import output_of, run_script

traces = pytest.mark.skipif(not internals.can_trace(), reason="this torch is too old to trace")
pytestmark = pytest.mark.filterwarnings("ignore:dropped a step")
INF, NAN = math.inf, math.nan


@pytest.fixture(params=["host", "device"])
def put(request):
    """The host reads each result at once and a device does not, so they take different paths."""
    where = "cpu" if request.param == "host" else request.getfixturevalue("device")
    return lambda values, **options: torch.tensor(values, device=where, **options)


def refused(compute, **options):
    with pytest.raises(safeops.BadValueError) as caught, safeops.guard(**{"trace": "nan", **options}):
        safeops.safe_loss(lambda: compute().sum())()
    return caught.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_tracing.py:{first + next(number for number, line in enumerate(lines) if text in line)}"


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def rooted(device):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Root()), nn.Linear(2, 1))
    nn.init.eye_(model[0].weight)
    return model.to(device)


def test_a_weight_that_is_not_finite_is_named_without_tracing(put):
    x = put([[1.0, 2.0]])
    model = rooted(x.device)
    model[2].weight.data[0, 1] = NAN
    error = refused(lambda: model(x), trace="off")
    assert "The weight '2.weight' of Sequential already holds NaN." in str(error)
    assert error.origin is None


def test_finite_weights_are_cleared_and_a_model_that_took_no_part_is_left_out():
    model, bystander = rooted("cpu"), nn.Linear(1, 1)
    bystander.weight.data.fill_(NAN)
    error = refused(lambda: model(torch.tensor([[-1.0, 2.0]])), trace="off")
    assert "The weights of Sequential are finite. SAFEOPS_TRACE=nan finds" in str(error)


def test_a_weight_is_named_when_its_check_has_waited(device):
    model = nn.Linear(2, 2).to(device)
    model.bias.data.fill_(INF)
    safeops.enable(mode="defer")
    torch.multinomial(model(torch.ones(2, device=device)).softmax(0), 1)
    with pytest.raises(safeops.BadValueError, match="weight 'bias' of Linear already holds an infinity"):
        safeops.check()


def test_spoilt_statistics_are_named_in_evaluation_and_a_mask_is_not():
    model = nn.Sequential(nn.BatchNorm1d(2)).eval()
    model.register_buffer("\x1b[2Jmask", torch.tensor(-INF))
    model[0].register_buffer("\x1b[2J", torch.tensor(NAN))
    model[0].running_mean[0] = NAN
    text = str(refused(lambda: model(torch.ones(2, 2)), trace="off"))
    assert "weight '0.running_mean' of Sequential already holds NaN, and 1 more is not finite." in text
    model[0].running_mean[0] = 0
    assert r"weight '0.\x1b[2J' of" in str(refused(lambda: model(torch.full((2, 2), NAN)), trace="off"))


@pytest.mark.skipif(internals.can_trace(), reason="for a torch that is too old to trace")
def test_a_torch_that_is_too_old_says_so_once(caplog):
    for mode in ("raise", "defer"):
        assert refused(lambda: torch.tensor([-1.0]).sqrt(), mode=mode).origin is None
    assert caplog.text.count("needs a newer torch") == 1


@traces
@pytest.mark.parametrize("mode", ["raise", "async", "defer", "skip", "debug"])
@pytest.mark.parametrize("consumer", ["multinomial", "binary_cross_entropy", "safe_loss"])
def test_the_origin_is_the_op_its_line_and_its_layer_in_every_mode(put, mode, consumer):
    x = put([[4.0, -1.3]])
    model = rooted(x.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    consume = {
        "multinomial": lambda p: p * torch.multinomial(p, 1),
        "binary_cross_entropy": lambda p: functional.binary_cross_entropy(p, torch.ones_like(p)),
        "safe_loss": safeops.safe_loss(lambda p: p),
    }[consumer]
    safeops.enable(mode=mode, trace="nan", max_skips=1)
    with pytest.raises(safeops.BadValueError) as caught:
        consume(model(x).sigmoid()).sum().backward()
        optimizer.step()
    origin = caught.value.origin
    assert caught.value.op == consumer
    assert (origin.op, origin.module, origin.backward, origin.cause) == ("sqrt", "1.0", False, "sqrt of -1.3")
    assert origin.where.endswith(line_of(Root, "sqrt"))
    assert f"The NaN was born at {origin.where}, in 1.0 (Root)" in str(caught.value)


@traces
@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda x: x.log(), "log of -2"),
        (lambda x: x.abs().log(), "log of 0"),
        (lambda x: x.clone().sqrt_(), "sqrt of -2"),
        (lambda x: x / x, "div of 0 and 0"),
        (lambda x: (-3.0) ** (x + 0.5), "pow of -3 and -1.5"),
        (lambda x: (x * 4).half().exp(), "overflow in float16, in exp of 12"),
        (lambda x: (x * 1e5).half(), "overflow in float16, in to_copy of [-2e+05, 3e+05]"),
        (lambda x: (x.half() * 30000).softmax(0), "overflow in float16, in mul of [-2, 3] and 30000"),
        (lambda x: torch._foreach_sqrt([x - 9, x])[1], "sqrt of [-2, 3]"),
        (lambda x: torch.sqrt(x, out=torch.full_like(x, NAN)), "sqrt of -2"),
        (lambda x: x[:0].mean(), "mean of no floating-point values"),
    ],
)
def test_the_cause_has_the_operands(put, compute, cause):
    x = put([-2.0, 0.0, 3.0])
    assert refused(lambda: compute(x)).origin.cause == cause


@traces
def test_a_value_is_followed_through_the_copies_of_inference_mode(put):
    x = put([[-1.0, 1e5], [1.0, 1.0]])
    with torch.inference_mode():
        x = x.clone()
        assert refused(lambda: x.sqrt().t().reshape(4).double()[None].contiguous()).origin.op == "sqrt"
        assert refused(lambda: x.half().t().flatten()).origin.cause.startswith("overflow in float16")


@traces
def test_a_cause_outlives_the_step_that_put_it_in_a_weight():
    model, x = nn.Linear(2, 1).half(), torch.zeros(2, dtype=torch.float16)
    safeops.enable(trace="nan")
    model(x).sum().backward()
    torch.optim.Adam(model.parameters()).step()  # its epsilon is 0 in float16
    error = refused(lambda: model(x))
    assert error.origin.op == "addcdiv"
    assert "The weight 'weight' of Linear already holds NaN" in str(error)


def overwritten(bad):
    bad[0] = 1
    return bad


@traces
@pytest.mark.parametrize(
    "repair",
    [
        torch.nan_to_num,
        overwritten,
        lambda bad: bad[1:],
        lambda bad: bad.masked_fill_(bad.isnan(), 0),
        lambda bad: torch.where(bad.isnan(), 0, bad),
        lambda bad: bad.new_ones(1),
    ],
)
def test_a_nan_that_was_repaired_is_not_blamed(put, repair):
    x = put([-1.0, 4.0])
    assert refused(lambda: (repair(x.sqrt()) + 7).acos()).origin.op == "acos"


@traces
def test_a_nan_that_never_reached_the_refused_tensor_is_not_blamed(put):
    x, keep = put([-1.0, 4.0]), put([False, True])

    def both_halves():
        whole = x.new_zeros(4)
        whole[:2], whole[2:] = x.sqrt(), x.acos()
        return whole[2:]

    for compute in (both_halves, lambda: (x.sqrt(), x.acos())[1], lambda: torch.where(keep, x.sqrt(), (x * 2).acos())):
        assert refused(compute).origin.op == "acos"


@traces
def test_of_two_nans_in_one_tensor_neither_is_blamed_once_one_may_be_gone(put):
    x = put([-1.0, 4.0])
    assert refused(lambda: x.sqrt().acos()).origin.op == "sqrt"
    error = refused(lambda: x.sqrt().acos()[1:] + 1)
    assert error.origin is None
    assert "- sqrt of -1, at " in str(error)
    assert "- acos of 2, at " in str(error)


MASKS = {
    "masked_fill": lambda scores, hide: scores.masked_fill(hide, -INF),
    "added": lambda scores, hide: scores + torch.zeros_like(scores).masked_fill(hide, -INF),
    "where": lambda scores, hide: torch.where(hide, -INF, scores),
    "log": lambda scores, hide: scores + (~hide).to(scores.dtype).log(),
    "lowest": lambda scores, hide: (scores - 400) + hide.to(scores.dtype) * torch.finfo(scores.dtype).min,
}


@traces
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_never_blamed(put, mask):
    scores, some, every = put([1.0, 300.0], dtype=torch.float16), put([True, False]), put([True, True])
    assert refused(lambda: (mask(scores, some).softmax(0) + 1).acos()).origin.op == "acos"
    assert refused(lambda: mask(scores.square(), some).softmax(0)).origin.op == "pow"
    origin = refused(lambda: mask(scores, every).softmax(0)).origin
    assert origin.cause == "softmax of -inf, as when a whole row is masked"


@traces
def test_what_no_op_computed_has_no_origin(put):
    data, x = put([NAN, 1.0]), put([1.0, 2.0])
    for compute, told in [
        (lambda: (data * 2).exp(), "The NaN was already there when mul read it, at "),
        (lambda: x.masked_fill(x > 1, -INF) * 2, "The infinity was given to masked_fill as a constant, at "),
    ]:
        error = refused(compute)
        assert error.origin is None
        assert told in str(error)


@traces
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_gradient_has_the_line_of_its_forward_call(put, reentrant):
    x = put([[0.0, 4.0]], requires_grad=True)
    model = rooted(x.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    safeops.enable(mode="skip", trace="nan", max_skips=1)
    (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(safeops.BadValueError, match="in the gradient of sqrt, whose forward call is at") as caught:
        optimizer.step()
    error, origin = caught.value, caught.value.origin
    assert (error.op, origin.op, origin.module, origin.backward) == ("step", "sqrt", "1.0", True)
    assert origin.where.endswith(line_of(Root, "sqrt"))
    assert origin.cause.endswith(" and 0")
    for copy in (pickle.loads(pickle.dumps(error)), steps.decode(steps.encode(error), 1)):
        assert (copy.origin, copy.origin.backward) == (origin, True)


def train(device):
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Flatten(), nn.Linear(24, 3)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        ids = torch.randint(9, (4, 3)).to(device)
        functional.cross_entropy(model(ids), ids[:, 0] % 3).backward()
        optimizer.step()
    return [*model.parameters(), torch.rand(1), torch.tensor(-1.0).sqrt().isnan()]


@traces
def test_tracing_changes_no_result_and_refuses_nothing(put, caplog):
    device = put([0.0]).device
    expected = train(device)
    safeops.enable(trace="nan")
    assert all(map(torch.equal, train(device), expected))
    assert not safeops.events()
    assert "does not see" not in caplog.text


@traces
def test_a_kernel_that_calls_other_ops_still_has_lazy_conjugates_and_autocast():
    @torch.library.custom_op("test_tracing::product", mutates_args=())
    def product(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    def results():
        with torch.autocast("cpu"):
            lowered = product(matrix.real)
        return torch.linalg.pinv(matrix), lowered

    matrix = torch.tensor([[1 + 2j, 3j], [0.1, 4 - 1j]])
    expected = results()
    with safeops.guard(trace="nan"):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@traces
@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("cross_entropy", lambda x, bad: functional.cross_entropy(x, bad)),
        ("one_hot", lambda x, bad: functional.one_hot(bad, 2)),
        ("index", lambda x, bad: x[bad]),
    ],
)
def test_the_guards_work_as_without_tracing(put, op, call):
    with pytest.raises(safeops.BadIndexError) as caught, safeops.guard(trace="nan"):
        call(put([[1.0, 2.0]]), put([5]))
    assert caught.value.op == op


@traces
def test_a_device_is_waited_for_only_when_the_log_is_full_and_the_origin_outlives_the_log(simulate, monkeypatch):
    from safeops._backends.torch.tracing.tracer import LINEAGE

    device, x = simulate(), torch.tensor([-1.0], device="npu")
    safeops.enable(trace="nan", mode="defer")
    monkeypatch.setattr(lineage, "MOST_OPERATIONS", 100)
    with internals.unobserved():
        LINEAGE.catch_up()
    device.reset()
    x = x.sqrt()
    first = weakref.ref(x.untyped_storage())
    for _ in range(98):
        x = x + 1
    assert device.syncs == 0
    assert first() is None
    for _ in range(201):
        x = x + 1
    assert device.syncs == 2 * 3  # each time, a wait for every stream and then a copy
    gc.collect()
    assert (
        sum(type(each) is lineage.Operation for each in gc.get_objects() if type(each) is not weakref.ProxyType) < 100
    )
    assert refused(lambda: x, mode="raise").origin.op == "sqrt"


@traces
def test_a_captured_graph_is_left_alone_and_that_is_said_once(simulate, caplog):
    device, x = simulate(), torch.ones(2, device="npu")
    with safeops.guard(trace="nan"), device._capturing(), device._record() as recording:
        x.sqrt().sqrt()
    assert [work.kernel for work in recording.work] == ["aten::sqrt"] * 2
    assert caplog.text.count("does not see inside a captured graph") == 1


@traces
def test_tracing_ends_with_its_scope_or_with_disable_and_leaves_other_modes_in_order():
    from torch.utils.flop_counter import FlopCounterMode

    with contextlib.suppress(KeyError), safeops.guard(trace="nan"):
        with safeops.guard():
            assert refused(lambda: torch.tensor(-1.0).sqrt(), trace="off").origin is None
        assert len(internals.dispatch_modes()) == 1
        raise KeyError
    assert internals.dispatch_modes() == []
    with FlopCounterMode(display=False) as counter:
        safeops.enable(trace="nan")
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 16
    assert [type(mode).__name__ for mode in internals.dispatch_modes()] == ["NanTracer"]
    safeops.disable()
    assert internals.dispatch_modes() == []


@traces
def test_a_new_thread_is_traced_and_an_older_one_says_that_it_is_not(caplog):
    origins, go = {}, threading.Event()

    def draw(name):
        go.wait()
        try:
            torch.multinomial(torch.tensor([-1.0]).sqrt(), 1)
        except safeops.BadValueError as error:
            origins[name] = error.origin and error.origin.op

    threads = [threading.Thread(target=draw, args=(name,)) for name in ("older", "new")]
    threads[0].start()
    safeops.enable(trace="nan")
    threads[1].start()
    go.set()
    for thread in threads:
        thread.join()
    assert origins == {"older": None, "new": "sqrt"}
    assert caplog.text.count("does not see threads that began before") == 1


@traces
def test_a_data_loader_still_loads_in_its_workers():
    safeops.enable(trace="nan")
    rows = torch.arange(8.0).view(4, 2)
    assert torch.equal(torch.cat(list(torch.utils.data.DataLoader(rows, batch_size=2, num_workers=1))), rows)


@traces
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_function_is_still_compiled_whole(backend, caplog):
    graphs, x = [], torch.tensor([1.0, 4.0], requires_grad=True)

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sqrt() * 2, backend=compiler, fullgraph=True)
    safeops.enable(trace="nan")
    for _ in range(2):
        compiled(x).sum().backward()
    assert (len(graphs), x.grad.tolist()) == (1, [2, 1])
    assert refused(lambda: compiled(x).acos()).origin.cause == "acos of 2"
    assert caplog.text.count("does not see") == caplog.text.count("the ops that torch.compile fuses") == 1


LLAMA = """
    import safeops.auto
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=4)
    model = LlamaForCausalLM(LlamaConfig(**sizes)).half().eval()
    for weight in model.model.layers[1].mlp.parameters():
        weight.data *= 1000
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    try:
        model.generate(prompts, attention_mask=prompts > 0, do_sample=True, max_new_tokens=4, pad_token_id=0)
    except safeops.BadValueError as error:
        print(error.origin.module, error.origin.where, error, sep="\\n")
"""


@traces
@pytest.mark.portable  # the smaller models above are traced on both paths
def test_an_overflow_in_one_mlp_of_a_llama_is_found_during_generate(tmp_path):
    pytest.importorskip("transformers")
    process = run_script(tmp_path, LLAMA, SAFEOPS_TRACE="nan")
    module, where, *message = output_of(process).splitlines()
    assert (module, where) == ("model.layers.1.mlp.down_proj", "train.py:13")
    assert message[0].startswith("multinomial: value NaN")
    assert "The NaN began as an infinity at train.py:13, in model.layers.1.mlp.down_proj (Linear)" in message[-1]
    assert "overflow in float16, in mm of [" in message[-1]
    assert "does not see" not in process.stderr
