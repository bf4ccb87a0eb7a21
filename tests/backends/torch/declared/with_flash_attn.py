"""A program for test_libraries.py. flash-attn's own Python code runs, with a stand-in for its CUDA extension."""

import sys
import types

import pytest
import torch

import safeops

launched = []


def varlen_fwd(q, k, v, out, starts, key_starts, *_):
    launched.append((starts.tolist(), key_starts.tolist()))
    return q.clone(), q.new_zeros(2, 6), q.new_zeros(0), torch.zeros(2, dtype=torch.int64)


def varlen_bwd(dout, q, k, v, out, lse, dq, dk, dv, starts, key_starts, *_):
    launched.append((starts.tolist(), key_starts.tolist()))
    return dq.zero_(), dk.zero_(), dv.zero_(), lse.clone()


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def main():
    sys.modules["flash_attn_2_cuda"] = types.SimpleNamespace(varlen_fwd=varlen_fwd, varlen_bwd=varlen_bwd)
    safeops.enable()
    import flash_attn

    for op in (
        flash_attn.flash_attn_interface._flash_attn_varlen_forward,
        flash_attn.flash_attn_interface._flash_attn_varlen_backward,
    ):
        op.register_kernel("cpu", op._init_fn)
    qkv, good, bad = torch.zeros(6, 3, 2, 8, requires_grad=True), int32(0, 2, 6), int32(0, 2, 7)
    q, kv = qkv[:, 0], qkv[:, 1:]
    for argument, attend in (
        ("cu_seqlens_q", lambda starts: flash_attn.flash_attn_varlen_func(q, q, q, starts, good, 4, 4)),
        ("cu_seqlens_k", lambda starts: flash_attn.flash_attn_varlen_func(q, q, q, good, starts, 4, 4)),
        ("cu_seqlens_q", lambda starts: flash_attn.flash_attn_varlen_kvpacked_func(q, kv, starts, good, 4, 4)),
        ("cu_seqlens_k", lambda starts: flash_attn.flash_attn_varlen_kvpacked_func(q, kv, good, starts, 4, 4)),
        ("cu_seqlens", lambda starts: flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 4)),
    ):
        safeops.disable()
        attend(bad)
        assert [0, 2, 7] in launched.pop()
        safeops.enable()
        with pytest.raises(safeops.BadIndexError, match=rf"^flash_attn_varlen: offset 7 at {argument}\[2\]"):
            attend(bad)
        attend(good)
        safeops.enable(mode="defer")
        result = attend(bad)
        with pytest.raises(safeops.BadIndexError):
            result.sum().backward()
            safeops.check()
        assert launched[:2] == [([0, 2, 6], [0, 2, 6])] * 2 and launched[2:] in ([], launched[:1])
        launched.clear()
    safeops.enable()
    pages = torch.zeros(1, 256, 2, 8)
    flash_attn.flash_attn_varlen_func(q, pages, pages, good, int32(0, 9, 99), 4, 90, block_table=int32([0], [0]))
    compiled = torch.compile(flash_attn.flash_attn_varlen_qkvpacked_func, fullgraph=True, backend="aot_eager")
    compiled(qkv, good, 4).sum().backward()
    with pytest.raises(safeops.BadIndexError, match="offset 7"):
        compiled(qkv, bad, 4)
    print("done")


main()
