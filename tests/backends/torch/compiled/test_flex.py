"""The lookups in flex attention's score and mask functions. Most cases skip the kernel, which compiles slowly."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import safeops
from tests.backends.torch.compiled.models import checks_in, graphs_and_breaks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
X = torch.rand(2, 2, 64, 16)


def by_distance(bias):
    def score(value, batch, head, query, key):
        return value + bias[(query - key).abs()]

    return score


LINE = f"test_flex.py:{by_distance.__code__.co_firstlineno + 2}"


def blocks(mask, batch=None, length=64):
    return create_block_mask(mask, batch, None, length, length, "cpu", BLOCK_SIZE=16)


def window(batch, head, query, key):
    return (query - key).abs() < 8


class Launches(list):
    """A backend that runs the traced graph op by op, and keeps the block mask of each launch in place of making it."""

    def __call__(self, graph, inputs):
        return compile_fx(graph, inputs, self._interpreted, {"fx_graph_cache": False})

    def _interpreted(self, graph, inputs, **_):
        for node in graph.graph.nodes:
            if node.target in (torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward):
                node.target = self._launch
        graph.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def _launch(self, query, key, value, *rest):
        self.append(next(each for each in rest if isinstance(each, (tuple, list))))
        return query, key, value, ()


def refusal(*functions, query=X, **options):
    torch._dynamo.reset()
    try:
        torch.compile(flex_attention, backend=Launches().__call__, fullgraph=True)(query, X, X, *functions, **options)
    except safeops.BadIndexError as error:
        return str(error).splitlines()[0].rpartition(" (")[0]
    return None


@torch.no_grad()
def test_a_bias_that_is_too_short_is_named_with_its_line_in_every_mode():
    safeops.enable()
    attend, bias, mask = torch.compile(flex_attention, dynamic=False), torch.rand(32), blocks(window)
    wide = blocks(lambda batch, head, query, key: (query - key).abs() < 20)
    wide.mask_mod = window  # so that one graph serves both
    expected = flex_attention(X, X, X, by_distance(F.pad(bias, (0, 32))), mask)
    for mode in ("raise", "async", "defer"):
        safeops.enable(mode=mode)
        torch.testing.assert_close(attend(X, X, X, by_distance(bias), mask), expected)
        with pytest.raises(safeops.BadIndexError, match=r"index 47 at query\[0\] is outside \[-32, 32\)") as caught:
            assert not attend(X, X, X, by_distance(bias), wide).any()  # the launch visited no block
            safeops.check()
        assert caught.value.where.endswith(LINE)


SHORT, PAIRS, IDS = torch.rand(40), torch.rand(2, 40), torch.arange(64)
ONE, ROWS = torch.rand(1), torch.rand(40, 1)


@pytest.mark.parametrize(
    ("score", "text"),
    [
        (lambda s, b, h, q, k: s + SHORT[k], "index: index 40 at key[40] is outside [-40, 40) for dim 0"),
        (lambda s, b, h, q, k: s + ONE[h], "index: index 1 at head[1] is outside [-1, 1) for dim 0"),
        (lambda s, b, h, q, k: s + PAIRS[h, q - k], "index: index -63 at query[0] is outside [-40, 40) for dim 1"),
        (lambda s, b, h, q, k: s + PAIRS[b][q], "index: index 40 at query[40] is outside [-40, 40) for dim 0"),
        (
            lambda s, b, h, q, k: s + SHORT[IDS[q] // 2 + 9 * b],
            "index: index 40 at (batch, query)[1, 62] is outside [-40, 40) for dim 0",
        ),
        (
            lambda s, b, h, q, k: s + SHORT[IDS[q + 1] // 2],
            "index: index 64 at query[63] is outside [-64, 64) for dim 0",
        ),
        (lambda s, b, h, q, k: s + F.embedding(q - 1, ROWS)[0], "embedding: id -1 at query[0] is outside [0, 40)"),
        (lambda s, b, h, q, k: s + SHORT[IDS[k] // 2 - 40], None),
    ],
)
@pytest.mark.portable
def test_each_form_of_lookup(score, text, said):
    safeops.enable()
    assert refusal(score) == text
    assert not [message for message in said() if "unchecked" in message]


@pytest.mark.portable
def test_an_index_that_the_shapes_prove_costs_nothing_and_one_from_the_score_is_announced(said):
    def attend(score):
        return checks_in(lambda x: flex_attention(x, x, x, score), X)

    safeops.enable()
    bias = torch.rand(2, 127)
    assert attend(lambda s, b, h, q, k: s + bias[h, q - k + 63] + bias[b][(q - k).abs()] + IDS[k]) == []
    narrow = IDS.int()
    assert attend(lambda s, b, h, q, k: s + SHORT[(narrow[q] - narrow[k]).clamp(0, 39)]) == []
    assert not said()
    assert attend(lambda s, b, h, q, k: s + SHORT[s.long()]) == []
    assert ["depends on the score" in message for message in said()] == [True]


@pytest.mark.portable
def test_exactly_the_blocks_that_the_kernel_visits_are_checked():
    safeops.enable()
    launches, pick, outcomes = Launches(), random.Random(0), set()
    attend = torch.compile(flex_attention, backend=launches.__call__, fullgraph=True)
    in_score, in_mask, ones = torch.zeros(2, 64, 64).long(), torch.zeros(2, 64, 64).long(), torch.ones(1)
    allowed = torch.zeros(2, 64, 64, dtype=torch.bool)

    def score(value, batch, head, query, key):
        return value + ones[in_score[batch, query, key]]

    def mask(batch, head, query, key):
        return allowed[batch, query, key] & (ones[in_mask[batch, query, key]] > 0)

    for _ in range(40):
        kinds = torch.tensor(pick.choices([0, 1, 2], k=32)).view(2, 4, 4)  # empty, partial or full
        allowed.copy_(kinds.repeat_interleave(16, 1).repeat_interleave(16, 2) > torch.arange(64) % 2)
        listed, table = blocks(mask, batch=2), pick.choice([in_score, in_mask])
        batch, query, key = pick.randrange(2), pick.randrange(64), pick.randrange(64)
        table[batch, query, key] = 5
        try:
            attend(X, X, X, score, listed)
            found = None
        except safeops.BadIndexError as error:
            found = error.value, error.position
        kind = kinds[batch, query // 16, key // 16].item()
        assert found == ((5, (batch, query)) if kind == 1 or (kind == 2 and table is in_score) else None)
        outcomes.add((kind, table is in_score))
        table.zero_()
    assert len(outcomes) == 6


@pytest.mark.portable
def test_lengths_that_change_add_no_graph():
    safeops.enable()
    attend, score = torch.compile(flex_attention, backend=Launches().__call__, dynamic=True), by_distance(SHORT)
    for length in (20, 40, 7):
        attend(*[torch.rand(3, 2, length, 16)] * 3, score)
    with pytest.raises(safeops.BadIndexError, match="index 40"):
        attend(*[torch.rand(3, 2, 41, 16)] * 3, score)
    assert graphs_and_breaks() == (1, 0)


def test_while_a_fault_waits_neither_pass_visits_a_block(monkeypatch):
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)  # no CPU backward
    safeops.enable(mode="defer")
    launches, query, bias = Launches(), X.clone().requires_grad_(), torch.rand(16)
    attend = torch.compile(flex_attention, backend=launches.__call__)
    attend(query, X, X, by_distance(bias), blocks(window)).sum().backward()
    assert [[bool(mask[place].any()) for place in (2, 4, 6, 8)] for mask in launches] == [[False] * 4] * 2
    with pytest.raises(safeops.BadIndexError):
        safeops.check()


@pytest.mark.parametrize("options", [{"query": X[:, :, :1]}, {"kernel_options": {"BACKEND": "FLASH"}}])
def test_a_kernel_that_cannot_take_an_empty_mask_is_checked_at_once(options):
    safeops.enable(mode="defer")
    assert "index 63" in refusal(by_distance(SHORT), **options)


@pytest.mark.portable
def test_grouped_heads_a_captured_size_and_a_subgraph_are_checked(said, monkeypatch):
    def attend(query, key, slopes):
        def score(value, batch, head, row, column):
            return value + slopes[head] * SHORT[column + SHORT.shape[0] - key.shape[2]]

        return checkpoint(
            lambda query: flex_attention(query, key, key, score, enable_gqa=True), query, use_reentrant=False
        )

    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)  # no CPU backward
    safeops.enable()
    compiled = torch.compile(attend, backend=Launches().__call__, dynamic=True, fullgraph=True)
    query, key = torch.rand(3, 4, 24, 16, requires_grad=True), torch.rand(3, 2, 24, 16)
    compiled(query, key, torch.rand(4))
    assert not said()
    with pytest.raises(safeops.BadIndexError, match=r"index 2 at head\[2\]"):
        compiled(query, key, torch.rand(2))


@pytest.mark.portable
def test_a_graph_of_atens_ops_is_checked():
    graph = make_fx(lambda x, bias: (flex_attention(x, x, x, by_distance(bias)),))(X, torch.rand(64))
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match="index 63"):
        Launches()(graph, [X, SHORT])(X, SHORT)


def test_without_the_compiler_and_in_making_a_block_mask_the_lookups_are_checked():
    def mask(batch, head, query, key):
        return SHORT[key] > 0

    safeops.enable()
    with pytest.raises(safeops.BadIndexError):
        flex_attention(X, X, X, by_distance(SHORT))
    for make in (blocks, torch.compile(blocks, backend=Launches().__call__)):
        with pytest.raises(safeops.BadIndexError, match="index 40") as caught:
            make(mask)
        assert caught.value.where.endswith(f"test_flex.py:{mask.__code__.co_firstlineno + 1}")
