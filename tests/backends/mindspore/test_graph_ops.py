"""The ops inside a graph, with no edit to the model."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from safeops._backends.mindspore import internals
from tests.backends.mindspore import spellings
from tests.backends.mindspore.calls import floats, ints, table

GOOD, BAD = [0, 2, 1], [0, 70000, 1]
pytestmark = pytest.mark.usefixtures("graph_mode", "in_empty_folder")


def raw(value):
    if isinstance(value, (tuple, list)):
        return [raw(item) for item in value]
    return value.dtype, value.shape, value.asnumpy().tobytes()


class WithGradient(nn.Cell):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.both = cell, ops.value_and_grad(cell)

    def construct(self, *inputs):
        return self.both(*inputs)


def test_every_spelling_gives_stocks_bytes_and_names_its_line(notices):
    def indices(bad=None):
        return ints([BAD if name == bad else GOOD for name in spellings.NAMES])

    graph = WithGradient(spellings.Spellings())
    expected = raw(graph(table(), indices()))
    safeops.enable()
    assert raw(graph(table(), indices())) == expected
    found, wanted = {}, {}
    for name in spellings.NAMES:
        with pytest.raises(safeops.BadIndexError) as caught:
            graph(table(), indices(bad=name))
        error = caught.value
        found[name] = error.op, error.value, error.valid[1], error.where.rpartition("/")[2]
        wanted[name] = getattr(spellings.Spellings, name).__doc__, 70000, 3, f"spellings.py:{spellings.line_of(name)}"
    assert found == wanted
    assert raw(graph(table(), indices())) == expected
    assert notices() == []


def cell_of(function, **attributes):
    cell = type(function.__name__, (nn.Cell,), {"construct": function})()
    for name, value in attributes.items():
        setattr(cell, name, value)
    return cell


def refusal(function, *args):
    with pytest.raises(safeops.BadInputError) as caught:
        function(*args)
    return caught.value


def test_unguarded_a_graph_takes_a_bad_label_and_writes_into_the_wrong_row():
    def stock(self, x, i):
        y = x * 1
        y[i * 0, i] = -1.0
        return y, self.loss(x, i)

    written, loss = cell_of(stock, loss=nn.SoftmaxCrossEntropyWithLogits(sparse=True))(table(), ints([0, 3, 1]))
    assert written.asnumpy()[1, 0] == -1
    assert loss.asnumpy()[1] == 0


def test_the_error_is_eager_codes_word_for_word():
    class Model(nn.Cell):
        def __init__(self):
            super().__init__()
            self.body = nn.SequentialCell([nn.Embedding(3, 3), nn.Dense(3, 3)])

        def construct(self, ids, labels, points):
            scores = self.body(ids)
            return ops.cross_entropy(scores, labels) + ops.gather_nd(scores, points).sum()

    safeops.enable()
    model, good, points = Model(), ints(GOOD), ints([[0, 0], [1, 1]])
    batches = [
        (ints([0, 3, 9]), good, points),
        (good, ints([-100, -1, 0]), points),
        (good, good, ints([[0, 0], [1, 4]])),
    ]
    compiled = [refusal(model, *batch) for batch in batches]
    ms.set_context(mode=ms.PYNATIVE_MODE)
    for batch, error in zip(batches, compiled):
        eager = refusal(model, *batch)
        assert [line for line in str(error).splitlines() if "called from" not in line] == [
            line for line in str(eager).splitlines() if "called from" not in line
        ]
        assert vars(error) == vars(eager)


def lone(self, x, i):
    return x[i]


def paired(self, x, i):
    return x[i, i * 0]


def scalar_and_slice(self, x, i):
    return x[i[0], 1:]


def written(self, x, i):
    y = x * 1
    y[i, i * 0] = -1.0
    return y


@pytest.mark.parametrize("function", [lone, paired, scalar_and_slice, written])
def test_a_negative_index_is_refused_just_where_stock_refuses_it(function):
    try:
        expected = raw(cell_of(function)(table(), ints([-1, 0])))
    except RuntimeError:
        expected = None
    safeops.enable()
    if expected is None:
        assert refusal(cell_of(function), table(), ints([-1, 0])).valid == (0, 3)
    else:
        assert raw(cell_of(function)(table(), ints([-1, 0]))) == expected


def test_branches_loops_and_unusual_programs(notices):
    def pick(x, i):
        return x[i]

    def construct(self, x, i, count):
        total = x[0]
        while count > 0:
            if count < 2:
                total = total + x[i[0]].sum(0)
            count -= 1
        entries, parts, key = {"a": x, "b": x * 2}, [x, x + 1], "b"
        last = len(parts) - 1
        parts[last] = entries[key]
        mapped = self.map(pick, (x, x), (i[1], i[2]))
        for k in (1, 2):
            total = total + ops.exp(x * k)[i[1]].sum(0)
        return total, parts[last][:last], x[1:, x.shape[last] - 2], mapped, x[ms.numpy.arange(2)]

    graph, good = cell_of(construct, map=ops.HyperMap()), ints([GOOD] * 3)
    expected = raw(graph(table(), good, ints(3)))
    safeops.enable()
    assert raw(graph(table(), good, ints(3))) == expected
    graph(table(), ints([BAD, GOOD, GOOD]), ints(0))  # that branch is not taken
    for row in range(3):
        assert refusal(graph, table(), ints([BAD if k == row else GOOD for k in range(3)]), ints(3)).value == 70000
    assert notices() == []


def get(container, key):
    return container[key]


def call(function, value):
    return function(value)


def test_subscripts_and_calls_of_what_is_no_tensor_are_unchanged(notices):
    def construct(self, x, i):
        slices = get(x, slice(1, None)), get(x, (slice(1, None), 1)), get(x, (Ellipsis, None)), get(x, [0, 1])
        others = get({"a": x}, "a"), get(x, ms.mutable(1)), x * ms.Tensor(get(self.array, 1), ms.float32)
        return slices, others, call(self.layer, x), call(ops.exp, x), call(ops.Exp(), x), get(x, i)

    graph = cell_of(construct, array=np.arange(3.0), layer=nn.ReLU())
    expected = raw(graph(table(), ints(GOOD)))
    safeops.enable()
    assert raw(graph(table(), ints(GOOD))) == expected
    assert refusal(graph, table(), ints(BAD)).value == 70000
    assert notices() == []


@pytest.mark.skipif(internals.RELEASE == (2, 0), reason="2.0 does not compile it")
def test_a_value_that_python_computes_is_let_through_with_a_notice(notices):
    def construct(self, x, i):
        return (x, x * 2, x * 3)[i[1]][i]

    expected = raw(cell_of(construct)(table(), ints(GOOD)))
    safeops.enable()
    assert raw(cell_of(construct)(table(), ints(GOOD))) == expected
    (notice,) = notices()
    assert "the subscript at" in notice


def test_a_dynamic_shape_gives_the_range_and_the_position_of_that_run():
    def construct(self, x, i):
        return ops.gather(x, i, 1)

    safeops.enable()
    graph = cell_of(construct)
    graph.set_inputs(ms.Tensor(shape=[3, None], dtype=ms.float32), ms.Tensor(shape=[None, 2], dtype=ms.int32))
    rows = ints([[0, 1], [2, 2], [0, 0]])
    np.testing.assert_array_equal(graph(table(), rows).asnumpy(), table().asnumpy()[:, rows.asnumpy()])
    error = refusal(graph, floats(np.ones((3, 2))), rows)
    assert (error.value, error.position, error.count, error.valid) == (2, (1, 0), 2, (-2, 2))


def test_a_bad_constant_is_refused_and_a_good_one_costs_nothing(kernels):
    def construct(self, x):
        return ops.gather(x, self.rows, 0)

    safeops.enable()
    good = cell_of(construct, rows=ints(GOOD))
    good(table())
    assert kernels(good) == ["Gather"]
    assert refusal(cell_of(construct, rows=ints(BAD)), table()).value == 70000


def test_the_indices_of_a_subscript_share_one_check_of_few_kernels(kernels):
    def construct(self, x, a, b, c):
        return x[a, b, c]

    graph, inputs = cell_of(construct), (floats(np.ones((3, 3, 3))), ints(GOOD), ints(GOOD), ints(GOOD))
    graph(*inputs)
    stock = len(kernels(graph))
    safeops.enable()
    graph(*inputs)
    assert 0 < len(kernels(graph)) - stock <= 12


def test_a_refused_write_to_a_parameter_spoils_no_row():
    def construct(self, x, i):
        self.first[i[0]] = x
        return ops.scatter_update(self.second, i[1], x)

    safeops.enable()
    first, second = (ms.Parameter(table(), name=name) for name in ("first", "second"))
    graph = cell_of(construct, first=first, second=second)
    refusal(graph, -table(), ints([BAD, GOOD]))
    assert raw((first, second)) == raw((table(), table()))
    assert refusal(graph, -table(), ints([[0, 1, 2], BAD])).op == "scatter"
    assert raw((first, second)) == raw((-table(), table()))
    graph(table() * 2, ints([[0, 1, 2]] * 2))
    assert raw((first, second)) == raw((table() * 2, table() * 2))


def test_on_ascend_int64_is_only_cast_and_no_value_slips_through_the_cast(called_ascend, kernels):
    def construct(self, x, i):
        return ops.gather(x, i, 0)

    safeops.enable()
    graph = cell_of(construct)
    assert raw(graph(table(), ms.Tensor(GOOD, ms.int64))) == raw(floats(table().asnumpy()[GOOD]))
    assert set(kernels(graph, on="int64")) == {"Cast", "Gather"}
    for value in (-1, 3, 2**32, 2**32 + 1, 2**40 + 2, -(2**63)):
        error = refusal(graph, table(), ms.Tensor(np.array([0, value, 1])))
        assert (error.value, error.position, error.valid) == (value, (1,), (0, 3))


def test_the_cpu_remedy_pins_the_ops_of_a_graph(called_ascend, kernels):
    def construct(self, x, i):
        return (
            ops.gather_elements(x, 1, i.reshape(3, 1)).sum() + self.words(i).sum() + ops.gather_nd(x, i[None, :2]).sum()
        )

    graph = WithGradient(cell_of(construct, words=nn.Embedding(3, 3)))
    expected = raw(graph(table(), ints(GOOD)))
    safeops.enable(fallback="gather_nd,embedding")
    assert raw(graph(table(), ints(GOOD))) == expected
    assert sorted(kernels(graph, pinned=True)) == ["Gather", "GatherNd"]
    assert {(event.kind, event.op) for event in safeops.events()} == {
        ("fallback", "gather_nd"),
        ("fallback", "embedding"),
    }
    assert refusal(graph, table(), ints(BAD)).value == 70000


def test_a_suspect_input_warns_and_stops_nothing():
    def construct(self, boxes):
        return self.nms(boxes)

    safeops.enable()
    with pytest.warns(safeops.SafeOpsWarning, match=r"NaN at bboxes\[1, 1\]"):
        kept = cell_of(construct, nms=ops.NMSWithMask())(floats([[0, 0, 1, 1, 0.9], [0, np.nan, 2, 2, 0.8]]))
    assert kept[2].shape == (2,)


def test_a_graph_that_does_not_compile_with_checks_runs_without_and_says_so_once(notices):
    def pick(x, i):
        return x[i]

    def construct(self, x, i):
        return ops.vmap(pick, (None, 0))(x, i.reshape(3, 1))

    graph = cell_of(construct)
    expected = raw(graph(table(), ints(GOOD)))
    safeops.enable()
    assert [raw(graph(table(), ints(GOOD))) for _ in range(2)] == [expected] * 2
    (notice,) = notices()
    assert "the graph of construct runs without checks, because it does not compile with them (" in notice


def test_mindspores_own_error_shows_the_users_text(notices):
    def construct(self, x, i):
        return ops.gather(x, i, 0) + x[i[:2]]

    def quoted():
        with pytest.raises(ValueError, match="broadcast") as caught:
            cell_of(construct)(table(), ints(GOOD))
        return [line for line in str(caught.value).splitlines() if "x[i" in line or "_safeops" in line]

    expected = quoted()
    safeops.enable()
    assert quoted() == expected
    assert expected or internals.RELEASE == (2, 0)  # which quotes no source here
    assert notices() == []


def test_a_primitive_that_the_source_does_not_show_is_named_once(notices):
    def construct(self, x, i):
        return self.lookups[0](x, i, 0) + ops.gather(x, i * 1, 1)

    safeops.enable()
    for _ in range(2):
        cell_of(construct, lookups=(ops.Gather(),))(table(), ints(GOOD))
    (notice,) = notices()
    assert "gather (the primitive Gather" in notice


def test_graphs_with_and_without_checks_are_never_mistaken_for_each_other():
    def construct(self, x, i):
        return self.loss(x, i)

    graph, bad = cell_of(construct, loss=nn.SoftmaxCrossEntropyWithLogits(sparse=True)), ints([0, 3, 1])
    for _ in range(2):
        assert graph(table(), bad).asnumpy()[1] == 0
        with pytest.raises(safeops.BadIndexError), safeops.guard():
            graph(table(), bad)
        with safeops.guard(disable="compiled"):
            assert graph(table(), bad).asnumpy()[1] == 0


def test_guard_on_a_part_of_a_graph_checks_that_part_alone():
    class Part(nn.Cell):
        def __init__(self):
            super().__init__()
            self.loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True)

        def construct(self, x, i):
            return self.loss(x, i)

    def construct(self, x, i):
        return self.guarded(x, i[0]) + self.plain(x, i[1])

    graph = cell_of(construct, guarded=safeops.guard(Part()), plain=Part())
    graph(table(), ints([GOOD, BAD]))
    assert refusal(graph, table(), ints([BAD, GOOD])).module == "guarded.loss"


def test_exports_and_checkpoints_are_stocks(tmp_path):
    def saved():
        network(ints(GOOD))
        ms.save_checkpoint(network, "model.ckpt")
        ms.export(network, ints(GOOD), file_name="model", file_format="MINDIR")
        graph = ms.train._utils.read_proto("model.mindir").graph
        kinds = [node.op_type.split(":")[-2] for node in graph.node if ":" in node.op_type]
        return (tmp_path / "model.ckpt").read_bytes(), kinds, len(graph.parameter)

    network = nn.SequentialCell([nn.Embedding(3, 3), nn.Dense(3, 3)])
    expected = saved()
    safeops.enable()
    assert saved() == expected
    assert refusal(network, ints(BAD)).op == "embedding"


def test_the_phases_for_serving_are_checked_too():
    safeops.enable()
    network = nn.Embedding(3, 3)
    network.phase = "prefill"
    for _ in range(2):
        network(ints(GOOD))
        assert refusal(network, ints(BAD)).value == 70000


def test_a_loaded_graph_runs_and_is_said_to_be_unchecked(notices):
    network = nn.Embedding(3, 3)
    expected = raw(network(ints(GOOD)))
    ms.export(network, ints(GOOD), file_name="model", file_format="MINDIR")
    safeops.enable()
    assert raw(nn.GraphCell(ms.load("model.mindir"))(ints(GOOD))) == expected
    assert ["ms.load" in notice for notice in notices()] == [True]


class OwnGradient(nn.Cell):
    def construct(self, x, i):
        return x * 2

    def bprop(self, x, i, out, dout):
        return dout * 2, ops.zeros_like(i)


class OwnLookup(OwnGradient):
    def bprop(self, x, i, out, dout):
        return ops.gather(dout, i, 0), ops.zeros_like(i)


@pytest.mark.parametrize(("cell", "count"), [(OwnGradient, 0), (OwnLookup, 1)])
def test_a_lookup_in_a_custom_gradient_is_said_to_be_unchecked(notices, cell, count):
    safeops.enable()
    WithGradient(cell())(table(), ints(GOOD))
    assert ["OwnLookup.bprop" in notice for notice in notices()] == [True] * count
