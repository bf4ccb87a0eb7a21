"""`safeops.checked` on a function of torch's tensors, and on a Triton kernel, which Triton's interpreter runs."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import safeops
from safeops import checks
from safeops._decorators import writes
from tests.backends.torch.declared.ops import RULES, ints, rows


def gather(out, table, ids, starts, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    picked = tl.load(ids + row)
    tl.store(out + row * WIDTH + columns, tl.load(table + picked * WIDTH + columns, mask=picked >= 0, other=0))


def scatter(cache, slots, values):
    place = cache + tl.load(slots + tl.program_id(0))
    tl.store(place, tl.load(values + tl.program_id(0)))


def advance(positions):
    tl.store(positions + tl.program_id(0), tl.load(positions + tl.program_id(0)) + 1)


def tuned(kernel):
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    return triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [call() or 1.0] * 3)(kernel)


def with_width(kernel):
    return triton.heuristics({"WIDTH": lambda given: given["table"].shape[1]})(kernel)


declare = safeops.checked(**RULES)
STACKS = {
    "jit": lambda kernel: declare(kernel),
    "over autotune": lambda kernel: declare(tuned(kernel)),
    "under autotune": lambda kernel: tuned(declare(kernel)),
    "over both": lambda kernel: declare(tuned(with_width(kernel))),
    "under heuristics": lambda kernel: with_width(declare(kernel)),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_kernel_is_checked_before_it_reads_out_of_bounds(stack):
    kernel = STACKS[stack](InterpretedFunction(gather))
    table, out = rows("cpu", 5).detach()[:4], torch.zeros(2, 2)
    kernel[(2,)](out, table, ints("cpu", 1, 4), None, WIDTH=2)
    assert out[1].tolist() == [8, 9]  # from beyond the table
    safeops.enable()
    kernel[(2,)](out, table, starts=ints("cpu", 0, 4), ids=ints("cpu", 3, -1), WIDTH=2)
    assert out.tolist() == [[6, 7], [0, 0]]
    with pytest.raises(safeops.BadIndexError, match=r"^gather: index 4 at ids\[1\] is outside \[0, 4\)") as caught:
        kernel[(2,)](out, table, ints("cpu", 1, 4), None, WIDTH=2)
    assert "test_functions.py" in caught.value.where
    assert out.tolist() == [[6, 7], [0, 0]]


def test_a_limit_may_come_from_heuristics():
    kernel = safeops.checked(ids=checks.index("WIDTH"))(tuned(with_width(InterpretedFunction(gather))))
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"outside \[0, 2\)"):
        kernel[(1,)](torch.zeros(1, 2), rows("cpu").detach(), ints("cpu", 2), None)


def test_a_compiled_kernel_stays_the_same_object_with_the_same_cache_key():
    kernel = triton.jit(gather)
    assert declare(kernel) is kernel and kernel.cache_key == triton.jit(gather).cache_key
    safeops.enable()
    with pytest.raises(safeops.BadIndexError):  # before Triton looks for a GPU
        kernel[(1,)](torch.zeros(1, 2), rows("cpu"), ints("cpu", 4), None, WIDTH=2)
    with pytest.raises(safeops.ConfigError, match=r"'id' is not a parameter of gather. Did you mean 'ids'"):
        safeops.checked(id=checks.index("table"))(kernel)


def test_in_a_waiting_mode_a_kernel_reads_a_valid_row_and_the_fault_comes_later(device):
    kernel, out = declare(InterpretedFunction(gather)), torch.zeros(2, 2).to(device)
    safeops.enable(mode="defer")
    kernel[(2,)](out, rows(device, 5).detach()[:4], ints(device, 1, 4), None, WIDTH=2)
    assert out.tolist() == [[2, 3], [6, 7]]
    with pytest.raises(safeops.BadIndexError, match="index 4"):
        safeops.check()


def test_a_kernel_that_writes_gets_the_callers_own_tensors_and_is_checked_at_once(device):
    store = safeops.checked(slots=checks.index(3))(InterpretedFunction(scatter))
    step = safeops.checked(positions=checks.index(3))(InterpretedFunction(advance))
    safeops.enable(mode="defer")
    cache, positions = torch.zeros(4).to(device), ints(device, 0, 2)
    step[(2,)](positions)
    assert positions.tolist() == [1, 3]
    with pytest.raises(safeops.BadIndexError):
        store[(2,)](cache, positions, torch.ones(2).to(device))
    assert cache.tolist() == [0, 0, 0, 0]


_gather, _scatter = triton.jit(gather), triton.jit(scatter)
CACHE = torch.zeros(3)


def reads(table, ids, other):
    picked = table[ids]
    picked += 1
    fresh = torch.zeros_like(table).index_add_(0, ids, picked)
    _gather[(len(ids),)](other, table, ids, None)
    _scatter[(len(ids),)](torch.zeros(3), ids, picked)
    other[: len(ids.shape)] = 0
    ids = ids.clone()
    ids[ids < 0] = 0
    return fresh


def assigns(table, ids, other):
    other.layers[0][ids] = 0


def assigns_a_global(table, ids, other):
    CACHE[ids + 1] = 0


def copies(table, ids, other):
    flat = table.view(-1)
    flat.index_copy_(0, other, other)


def counts_up(table, ids, other):
    ids += 1


def uses_out(table, ids, other):
    torch.add(other, 1, out=ids)


def launches(table, ids, other):
    _scatter[(1,)](other, slots=ids.contiguous(), values=table)


def calls(table, ids, other):
    launches(table, ids, other)


@pytest.mark.parametrize(
    "function",
    [reads, assigns, assigns_a_global, copies, counts_up, uses_out, launches, calls],
    ids=lambda f: f.__name__,
)
def test_the_source_shows_whether_a_replacement_could_do_harm(function):
    assert writes.may_write(function, [checks.index("table")._replace(argument="ids")]) == (function is not reads)


def test_async_does_not_wait_and_leaves_the_other_arguments_as_they_are(simulate):
    @declare
    def function(table, ids, starts, notes):
        return ids, notes

    simulator, notes = simulate(), [{}]
    safeops.enable(mode="async")
    given = (rows("npu"), ints("npu", 1, 9), ints("npu", 0, 4))
    simulator.syncs = 0
    ids, passed = function(*given, notes)
    assert simulator.syncs == 0 and passed is notes
    with pytest.raises(safeops.BadIndexError, match="index 9"):
        ids.tolist()
    assert ids.tolist() == [1, 3]


def test_ids_with_gaps_are_not_replaced_since_a_kernel_may_have_been_told_their_strides(device):
    function = safeops.checked(ids=checks.index(9))(lambda ids: ids)
    safeops.enable(mode="defer")
    ids = ints(device, 1, 9, 2, 9)
    assert function(ids[::2]).stride() == (2,)
    with pytest.raises(safeops.BadIndexError):
        function(ids[1::2])


@pytest.mark.parametrize("on_forward", [False, True])
def test_a_custom_backward_never_gets_a_bad_index(device, on_forward):
    seen, rule = [], safeops.checked(ids=checks.index("table"))
    inner = (lambda function: function) if on_forward else rule
    launch = inner(lambda table, ids: table[:1].clone())

    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        return launch(table, ids)

    def backward(ctx, gradient):
        seen.extend(ctx.saved_tensors)
        return None, None

    methods = {"forward": staticmethod(rule(forward) if on_forward else forward), "backward": staticmethod(backward)}
    function = type("Lookup", (torch.autograd.Function,), methods)
    safeops.enable(mode="defer")
    with pytest.raises(safeops.BadIndexError):
        function.apply(rows(device), ints(device, 9)).sum().backward()
        safeops.check()
    assert [each.tolist() for each in seen] == [[3]] * on_forward


def test_the_error_names_the_row_of_the_dataset_and_the_layer():
    @safeops.checked(ids=checks.index(50))
    class Layer(torch.nn.Module):
        def forward(self, ids):
            return ids

    safeops.enable()
    model, ids = torch.nn.Sequential(Layer()), torch.arange(40).reshape(10, 4)
    ids[7, 1] = 99
    with pytest.raises(safeops.BadIndexError, match=r"^Layer.forward: index 99") as caught:
        for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids), batch_size=3):
            model(batch)
    assert (list(caught.value.samples), caught.value.module) == ([7], "0")


@safeops.checked(ids=checks.index("table"))
def first_row(table, ids):
    return table[0] + ids.sum()


def test_what_cannot_be_checked_is_said_once_and_runs(caplog):
    safeops.enable()
    for _ in range(2):
        torch.vmap(first_row, (None, 0))(rows("cpu"), ints("cpu", [9]))
        torch.jit.script(first_row)(rows("cpu"), ints("cpu", 9))
        safeops.checked(ids=checks.index("table", 5))(first_row.__wrapped__)(rows("cpu"), ints("cpu", 9))
        first_row(rows("meta"), ints("meta", 9))
    said = [record.getMessage().partition("because ")[2] for record in caplog.records]
    assert len(said) == 3
    assert "cannot be read" in said[0] and "TorchScript" in said[1] and "table has no dimension 5" in said[2]


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_unsigned_offsets_that_fall_are_refused(place, mode, shape):
    @safeops.checked(starts=checks.offsets(250))
    def last(starts):
        return starts[..., -1]

    safeops.enable(mode=mode)
    with pytest.raises(safeops.BadValueError, match="step -100 "):
        last(torch.tensor([0, 200, 100], dtype=torch.uint8).reshape(shape).to(place))
        safeops.check()
