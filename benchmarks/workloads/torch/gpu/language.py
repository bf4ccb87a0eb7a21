"""Language models from Hugging Face's Transformers, with random weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, MixtralConfig

from benchmarks.workloads import Case
from benchmarks.workloads.torch.gpu import in_bfloat16, loader, sized, with_adamw

NEW_TOKENS = 16


def _model(device: str, config: Any) -> Any:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config)


def _gpt2(device: str, layers: int) -> Any:
    full: dict = {"n_layer": layers, "vocab_size": 50_304}
    small: dict = {"n_layer": 1, "vocab_size": 128, "n_embd": 24, "bos_token_id": 0, "eos_token_id": 0}
    return _model(device, GPT2Config(**sized(device, full, small)))


def _llama_like(device: str, family: Callable[..., Any], layers: int, inner: int) -> Any:
    config = family(
        vocab_size=sized(device, 32_000, 128),
        hidden_size=sized(device, 1024, 128),
        intermediate_size=sized(device, inner, 64),
        num_hidden_layers=sized(device, layers, 1),
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    return _model(device, config).bfloat16()


def _training(device: str, model: nn.Module, sequences: int) -> Callable[[], None]:
    batch = loader(device, torch.randint(model.config.vocab_size, (sequences, sized(device, 1024, 8))))

    def loss() -> Tensor:
        (tokens,) = batch()
        return model(tokens, labels=tokens, use_cache=False).loss

    return with_adamw(model.train(), in_bfloat16(device, loss))


def _sampling(device: str, layers: int, **options: Any) -> Callable[[], object]:
    model = _llama_like(device, LlamaConfig, layers, 2816).eval()
    prompts = torch.randint(3, model.config.vocab_size, (4, 32)).to(device)  # the first three are special tokens
    options.update(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=True, top_p=0.9, pad_token_id=0)
    return lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)


def gpt2(device: str) -> Iterator[Case]:
    yield Case("GPT-2 124M, 8 x 1024", _training(device, _gpt2(device, 12), 8))


def compiled_gpt2(device: str) -> Iterator[Case]:
    yield Case("Compiled GPT-2, 4 layers", _training(device, torch.compile(_gpt2(device, 4)), 8))


def mixtral(device: str) -> Iterator[Case]:
    yield Case("Small Mixtral", _training(device, _llama_like(device, MixtralConfig, 6, 2048), 4))


def generate(device: str) -> Iterator[Case]:
    yield Case(f"Llama `generate`, {NEW_TOKENS} tokens", _sampling(device, 16))


def compiled_decoding(device: str) -> Iterator[Case]:
    """Given a static cache on a GPU, Transformers compiles the decoding step by itself. On the CPU it does not."""
    yield Case("Compiled decoding, static cache", _sampling(device, 4, cache_implementation="static"))
