"""The built-in patches that check other libraries, each against the real package."""

import ast
import importlib.util
import os
from pathlib import Path

import pytest
import torch

import safeops
from safeops._core.policy import patches
from tests.backends.torch.compiled.conftest import fresh_compiler  # noqa: F401
from tests.process import ROOT, output_of, run_python


def run_program(name, folder=None, **variables):
    """`folder` holds a package that the Makefile installs apart from the rest."""
    path = os.pathsep.join([str(ROOT), *([str(ROOT / ".venvs" / folder)] if folder else [])])
    return output_of(run_python("-m", f"tests.backends.torch.declared.{name}", cwd=ROOT, PYTHONPATH=path, **variables))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.portable
def test_liger():
    assert run_program("with_liger", TRITON_INTERPRET="1") == "done\n"


def test_ligers_kernels_for_other_hardware_have_the_parameters_that_the_patch_names():
    folder = Path(importlib.util.find_spec("liger_kernel").origin).parent.parent
    targets = patches.read(ROOT / "patches" / "liger.toml").targets
    assert len(targets) == 10
    for module, path, declaration in targets:
        found = ast.parse(folder.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8"))
        for name in path.split("."):
            found = next(node for node in found.body if getattr(node, "name", None) == name)
        assert {"ctx", *declaration.checks[0].parameters()} <= {argument.arg for argument in found.args.args}


@pytest.mark.portable
def test_flash_attention_with_a_stand_in_for_its_cuda_extension():
    assert run_program("with_flash_attn", "flash-attn") == "done\n"


@pytest.mark.slow
def test_torch_scatter():
    assert run_program("with_torch_scatter", "torch-scatter") == "done\n"


def test_rnnt_loss():
    from torchaudio.functional import rnnt_loss

    logits = torch.rand(2, 3, 3, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def loss(target=2, frames=2, length=1):
        found = rnnt_loss(logits, int32([1, target], [1, -7]), int32(3, frames), int32(2, length))  # -7 is padding
        return found.item(), torch.autograd.grad(found, logits)[0].tolist()

    expected = loss()
    assert loss(target=7)[0] > 0  # it reads another row's score, and says nothing
    safeops.enable()
    assert loss() == expected
    for bad, said in (
        ({"target": 5}, r"label 5 at targets\[0, 1\] is outside \[0, 5\)"),
        ({"length": 2}, r"label -7 at targets\[1, 1\]"),
        ({"length": -1}, r"value -1 at target_lengths\[1\]"),
        ({"frames": 0}, r"value 0 at logit_lengths\[1\]"),
    ):
        with pytest.raises(safeops.BadInputError, match=f"^rnnt_loss: {said}"):
            loss(**bad)
    safeops.enable(mode="defer")
    with pytest.raises(safeops.BadIndexError, match="label 5"):
        rnnt_loss(logits, int32([1, 5], [1, 0]), int32(3, 2), int32(2, 1)).item()
        reached = True
        safeops.check()
    assert reached


def test_variable_length_attention():
    """The kernel needs a GPU, so a call that gets as far as the kernel ends in torch's NotImplementedError."""
    from torch.nn.attention import varlen

    q, good = torch.zeros(6, 2, 8), int32(0, 2, 6)

    def outcome(starts, key_starts=good, key=q, **more):
        for attend in (varlen.varlen_attn, lambda *given, **named: varlen.varlen_attn_out(q.clone(), *given, **named)):
            try:
                attend(q, key, key, starts, key_starts, 4, 4, **more)
            except (safeops.BadInputError, RuntimeError) as error:
                yield getattr(error, "argument", "kernel")

    assert set(outcome(int32(0, 2, 7))) == {"kernel"}
    safeops.enable()
    assert set(outcome(good)) == set(outcome(good, int32(1, 2, 5))) == {"kernel"}
    assert [*outcome(int32(0, 2, 7)), *outcome(int32(2, 6)), *outcome(int32(0, 4, 2))] == ["cu_seq_q"] * 6
    assert list(outcome(good, int32(0, 2, 7))) == ["cu_seq_k"] * 2
    paged = {"seqused_k": int32(2, 30), "block_table": int32([0], [1])}
    assert set(outcome(good, int32(0, 2, 32), torch.zeros(2, 32, 2, 8), **paged)) == {"kernel"}


def test_jagged_tensors(device):
    def make(values, *offsets, **more):
        return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets).to(values.device), **more)

    values = torch.ones(6, 9)
    assert make(values, 0, 2, 7).offsets().tolist() == [0, 2, 7]
    safeops.enable()
    make(values, 1, 2, 5), make(values, 0, 9, jagged_dim=2), make(values, 3, 0, 6, lengths=torch.tensor([3, 3]))
    for offsets, more in (((0, 2, 7), {}), ((0, 4, 3), {}), ((0, 10), {"jagged_dim": 2})):
        with pytest.raises(safeops.BadInputError, match=r"^nested_tensor_from_jagged: .* at offsets"):
            make(values, *offsets, **more)

    def by_lengths(lengths):
        return torch.nested.nested_tensor_from_jagged(values, lengths=lengths).values()

    for call in (by_lengths, torch.compile(by_lengths, backend="eager", fullgraph=True)):
        call(torch.tensor([2, 4]))
        with pytest.raises(safeops.BadValueError, match="the sum of lengths is 7, but the size to fill is 6"):
            call(torch.tensor([3, 4]))

    safeops.enable(mode="async")
    offsets = torch.tensor([0, 2, 6]).to(device)
    assert torch.nested.nested_tensor_from_jagged(values.to(device), offsets).offsets() is offsets

    def doubled(values, offsets):
        jagged = torch.nested.nested_tensor_from_jagged(values, offsets)
        return (jagged + torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    compiled = torch.compile(doubled, fullgraph=True, backend="aot_eager")
    assert compiled(values, torch.tensor([0, 2, 6])).sum() == 108
    with pytest.raises(safeops.BadIndexError, match="offset 7"):
        compiled(values, torch.tensor([0, 2, 7]))
