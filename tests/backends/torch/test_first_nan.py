"""Stop at the first NaN, say where it came from, and word each hint rightly."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import safeops
from safeops._core.evidence import summary
from tests.backends.torch.test_samples import classify, table
from tests.process import run_script


def fit(model, dataset, device, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(DataLoader(dataset, 4), 1):
        classify(model, batch, device).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def with_nan():
    dataset = table([])
    dataset.tensors[0][21, 1] = math.nan
    return dataset


@pytest.mark.parametrize("mode", ["raise", "async", "defer", "debug"])
def test_a_step_raises_before_a_nan_reaches_a_weight(mode, place):
    unguarded, model = nn.Linear(4, 3).to(place), nn.Sequential(nn.Linear(4, 3)).to(place)
    safeops.enable(mode=mode)
    fit(unguarded, with_nan(), place)
    safeops.enable(mode=mode, gradients="finite")
    with pytest.raises(safeops.BadValueError, match="Check the loss first") as caught:
        fit(model, with_nan(), place)
    assert (caught.value.argument, caught.value.samples) == ("0.weight.grad", (21,))
    assert (bool(unguarded.weight.isfinite().all()), bool(model[0].weight.isfinite().all())) == (False, True)


@pytest.mark.parametrize("mode", ["raise", "async"])
def test_finite_gradients_cost_at_most_one_wait_a_step(mode, simulate):
    def syncs(gradients):
        safeops.enable(mode=mode, gradients=gradients)
        fit(model, table([], 4), "npu")
        before = simulator.syncs
        fit(model, table([]), "npu")
        return simulator.syncs - before

    simulator, model = simulate(), nn.Linear(4, 3).to("npu")
    assert syncs("finite") - syncs("any") <= 16


def test_an_overflow_is_left_to_the_grad_scaler():
    safeops.enable(gradients="finite")
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], lr=1, fused=True)
    scaler.scale(weight.sum() * 1e38).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.item(), scaler.get_scale(), safeops.events()) == (1, 2**15, [])


def test_a_traced_nan_that_reaches_a_step_is_reported_once_and_refused_never():
    safeops.enable(trace="nan")
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.warns(safeops.SafeOpsWarning, match=r"(?s)weight.grad.*was born at .*: sqrt of"):
        for _ in range(3):
            (model(torch.ones(2, 4)) - 100).sqrt().mean().backward()
            optimizer.step()
    assert [(event.kind, event.count) for event in safeops.events()] == [("suspect", 1)]


def test_the_error_of_a_distribution_gets_the_origin_and_an_unrelated_one_does_not():
    safeops.enable(trace="nan")
    logits = nn.Linear(4, 2)(torch.full([2, 4], -1.0).log())
    with pytest.raises(ValueError, match=r"(?s)invalid values.*The NaN was born at .*: log of -1"):
        torch.distributions.Categorical(logits=logits, validate_args=True)  # torch.compile turns the default off
    with pytest.raises(ValueError) as caught:
        torch.distributions.Normal(0.0, -1.0, validate_args=True)
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.portable
def test_any_error_about_a_nan_that_ends_the_program_gets_the_origin(tmp_path):
    source = "import safeops.auto, torch\nscores = (-torch.ones(2)).sqrt()\nint(scores[0].item())"
    said = run_script(tmp_path, source, SAFEOPS_TRACE="nan").stderr
    assert "ValueError: cannot convert float NaN" in said
    assert "The NaN was born at train.py:2: sqrt of -1." in said


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_the_summary_lists_every_bad_row_of_a_step_that_accumulates(place):
    safeops.enable(mode="skip")
    fit(nn.Linear(4, 3).to(place), table([1, 6, 14, 40]), place, accumulate=4)
    assert "dataset indices: [1, 6, 14, 40]" in summary._text(safeops.events())


def test_steps_go_on_from_the_number_in_a_loaded_optimizer(caplog):
    weight = nn.Parameter(torch.ones(3))
    saved = torch.optim.AdamW([weight]).state_dict()
    saved["state"] = {0: {"step": torch.tensor(500.0), "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}}
    safeops.enable()
    optimizer = torch.optim.AdamW([weight])
    optimizer.load_state_dict(saved)
    weight.sum().backward()
    optimizer.step()
    with pytest.raises(safeops.BadIndexError):
        F.cross_entropy(weight, torch.tensor(3))
    assert [record.step for record in caplog.records] == [optimizer.state[weight]["step"]] == [501]


def text_model(name):
    """A real architecture that takes 32 tokens, and a function that runs it on so many."""
    transformers = pytest.importorskip("transformers")
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in _HALF.items()}
    both = {"vocab_size": 100, "d_model": 16, **halves}
    encoder = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = {
        "Bart": {**both, "max_position_embeddings": 32},
        "Whisper": {**both, **tokens, "max_source_positions": 20, "max_target_positions": 32},
        "Roberta": {**encoder, "max_position_embeddings": 34, "type_vocab_size": 1},
        "GPT2": {**encoder, "n_positions": 32},
        "OPT": {**encoder, "max_position_embeddings": 32, "word_embed_proj_dim": 16, "ffn_dim": 16},
    }[name]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))
    if name == "Whisper":
        return lambda length: model(torch.ones(2, 80, 40), decoder_input_ids=torch.full((2, length), 5))
    return lambda length, **more: model(torch.full((2, length), 5), **more)


_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Bart", "Whisper", "Roberta", "GPT2", "OPT"])
def test_input_that_is_too_long_is_told_the_length_that_really_fits(name):
    safeops.enable()
    run = text_model(name)
    run(32)
    for length in (33, 40):
        with pytest.raises(safeops.BadIndexError, match=r"longer than the (table's )?32 positions") as caught:
            run(length)
        assert "class count" not in str(caught.value)


@pytest.mark.filterwarnings("ignore")
def test_a_token_type_is_not_taken_for_an_added_token():
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match="fewer token types"):
        text_model("Roberta")(4, token_type_ids=torch.ones(2, 4, dtype=torch.long))
