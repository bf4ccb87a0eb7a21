"""Mistakes that people have reported, each with its right outcome, and valid programs that were taken for mistakes."""

import re

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.backends.torch.test_rules import NAN, refused, require


@pytest.fixture(autouse=True)
def enabled():
    safeops.enable()


@pytest.mark.slow
def test_a_decoding_loop_that_overruns_its_static_cache_is_told_so(place):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(place).eval()
    cache = transformers.StaticCache(config=config, max_cache_len=6)
    ids, steps = torch.arange(5, device=place)[None], 0
    with refused("index 6 at index[0] is outside [0, 6)") as caught, torch.no_grad():
        while steps < 4:
            ids = model(ids, past_key_values=cache, use_cache=True).logits[:, -1:].argmax(-1)
            steps += 1
    assert steps == 2 and "a cache of 6 positions is full" in str(caught.value)


@pytest.mark.parametrize("positions", [[4], [3, 4, 5]])
@pytest.mark.parametrize("write", ["index_copy_", "assignment"])
def test_a_full_cache_is_not_blamed_on_ids_that_count_from_one(place, write, positions):
    cache, positions = torch.zeros(1, 2, 4, 3, device=place), torch.tensor(positions, device=place)
    keys = torch.ones(1, 2, len(positions), 3, device=place)
    with pytest.raises(safeops.BadIndexError, match=r"cache .*is full") as caught:
        if write == "assignment":
            cache[:, :, positions] = keys
        else:
            cache.index_copy_(2, positions, keys)
    assert "from 1" not in str(caught.value)


def test_a_rate_of_no_hits_in_no_tries_is_no_probability(place):
    hits, tries = torch.tensor([[1.0, 3, 0], [4, 4, 0]], device=place)
    with refused("bernoulli: value NaN at input[2] is outside [0, 1]"):
        torch.bernoulli(hits / tries)


def test_a_policy_whose_spread_is_nan_is_not_called_negative(place):
    spread = torch.tensor([0.4, NAN, 0.3], device=place)
    with refused("normal: value NaN at std[0, 1] is not a number >= 0 (2 of 6") as caught:
        torch.distributions.Normal(torch.zeros(2, 3, device=place), spread, validate_args=False).sample()
    assert "negative" not in str(caught.value)


def test_an_edge_to_a_missing_node_is_named_when_degrees_are_counted(place):
    targets = torch.tensor([1, 2, 3, 5], device=place)
    with refused("index 5 at index[3] is outside [0, 5)") as caught:
        torch.zeros(5, device=place).scatter_add_(0, targets, torch.ones(4, device=place))
    assert "test_known_cases.py" in caught.value.where


def test_a_graph_library_can_catch_the_error_and_read_its_edges_to_word_its_own(place):
    sources = torch.tensor([0, 1, 2, 5], device=place)
    with pytest.raises(IndexError, match="no node 5") as caught:
        try:
            torch.ones(5, 4, device=place).index_select(0, sources)
        except (IndexError, RuntimeError) as error:
            raise IndexError(f"no node {int(sources.max())}") from error
    assert re.search(r"index 5 at index\[3\] is outside \[0, 5\)", str(caught.value.__cause__))


def test_rows_that_were_sliced_out_of_a_sparse_matrix_must_be_numbered_anew():
    require("sparse_coo_tensor", "cpu")
    with refused("index 900000 at indices[0][0] is outside [0, 2)") as caught:
        torch.sparse_coo_tensor(torch.tensor([[900000, 900001], [3, 7]]), torch.ones(2), (2, 512))
    assert "After slicing" in str(caught.value)


def test_a_margin_loss_names_its_label(place):
    with refused("label 3 at target[1] is outside [0, 3)"):
        F.multi_margin_loss(torch.zeros(2, 3, device=place), torch.tensor([0, 3], device=place))


def test_a_nan_in_a_sampling_grid_never_reaches_the_gradient(place):
    image, grid = torch.ones(1, 1, 4, 4, device=place, requires_grad=True), torch.zeros(1, 2, 2, 2)
    grid[0, 1, 1, 0] = NAN
    with refused("value NaN at grid[0, 1, 1, 0]"):
        F.grid_sample(image, grid.to(place), padding_mode="border", align_corners=False).sum().backward()


@pytest.mark.parametrize(("dtype", "bad", "rows"), [(torch.int64, 7777, 32), (torch.int32, 40, 25)])
def test_a_stale_or_foreign_id_is_named(place, dtype, bad, rows):
    ids = torch.zeros(4, dtype=dtype, device=place).copy_(torch.tensor([1, 2, 3, bad]))
    with refused(f"id {bad} at input[3] is outside [0, {rows})"):
        F.embedding(ids, torch.ones(rows, 8, device=place))


def test_a_valid_step_is_captured_and_a_read_in_it_fails_in_the_devices_words(simulate):
    simulator = simulate()
    table, ids = torch.ones(32, 4, device="npu"), torch.tensor([1, 5, 9], device="npu")
    with simulator._capturing():
        cache = torch.zeros(32, 4, device="npu").index_copy_(0, ids, F.embedding(ids, table))
        total = cache[ids].gather(1, torch.zeros(3, 4, dtype=torch.long, device="npu")).sum()
        counts = F.one_hot(ids, 10).sum(0)
        with pytest.raises(RuntimeError, match="when stream is capturing") as caught:
            counts.tolist()
    assert total.item() == 12 and not isinstance(caught.value, safeops.SafeOpsError)


def test_a_mask_on_expanded_boxes_is_valid(place):
    boxes = torch.ones(2, 5, 1, 4, device=place).expand(2, 5, 6, 4)
    assert boxes[(torch.arange(60, device=place) % 2 == 0).view(2, 5, 6)].shape == (30, 4)


@pytest.mark.skipif(torch.__version__ < "2", reason="it takes no int32 index")
def test_int32_indices_are_valid(place):
    rows = torch.arange(16.0, device=place)[:, None].repeat(1, 300)
    assert rows[torch.arange(16, dtype=torch.int32, device=place)][:, 0].sum().item() == 120
