"""A small GPT-2 from Hugging Face's Transformers, with random weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.workloads import Case, within
from benchmarks.workloads.torch import training

VOCABULARY, NEW_TOKENS = 5_000, 20


def small(device: str, layers: int = 4) -> GPT2LMHeadModel:
    sizes: dict = {"vocab_size": VOCABULARY, "n_positions": 128, "n_embd": 128, "n_layer": layers, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)).to(device)


def step(device: str) -> Iterator[Case]:
    model, ids = small(device).train(), torch.randint(1, VOCABULARY, (4, 64)).to(device)
    call = training(torch.optim.AdamW(model.parameters(), lr=1e-5), lambda: model(ids, labels=ids).loss)
    yield Case("Small GPT-2, training", call, lambda: within(ids, VOCABULARY))


def compiled_step(device: str) -> Iterator[Case]:
    """With half the layers, since each variant compiles it from nothing and each worker traces it again."""
    model, ids = torch.compile(small(device, 2).train()), torch.randint(1, VOCABULARY, (4, 64)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    yield Case(
        "Small GPT-2, 2 layers, compiled", training(optimizer, lambda: model(ids, labels=ids, use_cache=False).loss)
    )


def generate(device: str) -> Iterator[Case]:
    """It samples, which makes more guarded calls for each token than greedy decoding does."""
    model, prompt = small(device).eval(), torch.randint(1, VOCABULARY, (1, 16)).to(device)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": True, "top_k": 50}
    yield Case(
        f"Small GPT-2, generate {NEW_TOKENS} tokens",
        lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options),
        lambda: within(prompt, VOCABULARY),
    )
