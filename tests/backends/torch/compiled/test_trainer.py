"""Hugging Face's Trainer with `torch_compile=True`, on a small GPT-2 whose data has one bad token id."""

import pytest
import torch
import transformers

import safeops
from tests.backends.torch.skip.training import assert_same, skips, state_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def train(folder, last_ids):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    quiet = {"bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        torch_compile=True,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": [1, 2, 3, last], "labels": [1, 2, 3, 4]} for last in last_ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return state_of(model, trainer.optimizer)


def test_raise_names_the_id(tmp_path):
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"id 50 at input\[1, 3\] is outside \[0, 50\)") as caught:
        train(tmp_path, [5, 6, 7, 50, 8, 9])
    assert "This is compiled code" in str(caught.value) and caught.value.samples == (3,)
    assert caught.value.module == "transformer.wte" and "test_trainer.py" in caught.value.where


def test_skip_ends_equal_to_a_run_without_that_step(tmp_path):
    expected = train(tmp_path, [5, 6, 8, 9])
    torch._dynamo.reset()
    safeops.enable(mode="skip")
    assert_same(train(tmp_path, [5, 6, 7, 50, 8, 9]), expected)
    assert skips() == 1
