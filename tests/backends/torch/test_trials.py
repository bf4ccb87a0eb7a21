"""The rewrite is tried on known answers before its first use, and gives way to the host if it fails."""

import pytest
import torch

import safeops
from safeops.testing._torch.host_call import Overload


def assign(dtype=torch.float32, accumulate=False):
    table, index = torch.ones(3, dtype=dtype, device="npu"), torch.tensor([1, 2], device="npu")
    return table.index_put_((index,), torch.tensor([5, 6], dtype=dtype, device="npu"), accumulate)


def kinds():
    return {event.kind for event in safeops.events()}


@pytest.mark.parametrize("defect", ["wrong", "missing"])
@pytest.mark.parametrize(("kernel", "accumulate"), [("put", False), ("aten::where", False), ("index_add", True)])
def test_a_rewrite_on_an_unsound_kernel_gives_way_to_the_host_and_says_so(simulate, caplog, defect, kernel, accumulate):
    simulate(faulting=["index_put"], **{defect: [kernel]})
    safeops.enable()
    assert [assign(accumulate=accumulate).tolist() for _ in range(2)] == [[1, 5 + accumulate, 6 + accumulate]] * 2
    assert kinds() == {"fallback"}
    (said,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "index_put runs on the host, because its rewrite failed a trial on npu:0" in said
    assert (" gave [[" if defect == "wrong" else "raised NotImplementedError") in said


def test_a_kernel_that_reads_through_its_index_is_caught_for_its_dtype_alone(simulate, monkeypatch):
    def call(op, named, own=Overload.call):
        if op.kernel == "aten::put_" and named["self"].dtype == torch.float16:
            index, source = named["index"], named["source"]
            named = {**named, "index": torch.arange(len(index)), "source": source[index % len(source)]}
        return own(op, named)

    monkeypatch.setattr(Overload, "call", call)
    safeops.enable()
    assert (assign().tolist(), kinds()) == ([1, 5, 6], {"rewrite"})
    assert (assign(torch.float16).tolist(), kinds()) == ([1, 5, 6], {"rewrite", "fallback"})


def test_a_trial_costs_two_syncs_once_and_draws_no_random_number(simulate):
    simulator, streams = simulate(), (torch.get_rng_state, torch.npu.get_rng_state)
    before = [stream() for stream in streams]
    safeops.enable(mode="defer")
    for _ in range(3):
        assign()
    assert simulator.syncs == 2
    torch.testing.assert_close([stream() for stream in streams], before)


def test_an_earlier_fault_is_not_blamed_on_the_rewrite(simulate, caplog):
    simulate(faulting=["aten::cumsum"])
    safeops.enable(mode="defer")
    torch.ones(2, device="npu").cumsum(0)
    with pytest.raises(RuntimeError, match="op_name=Cumsum"):
        assign()
    assert "failed a trial" not in caplog.text
    safeops.disable()
    simulate()


def test_a_captured_graph_takes_the_rewrite_only_after_its_trial(simulate, caplog):
    simulator = simulate()
    safeops.enable()
    with simulator._capturing():
        assign()
    assert kinds() == set()
    assert "Run one step before the capture" in caplog.text
    assign()
    simulator.reset()
    with simulator._capturing():
        assign()
    assert (simulator._launches["aten::put_"], simulator._launches["aten::_index_put_impl_"]) == (1, 0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("npu")])
def test_the_trial_passes_in_any_context(simulate, context):
    with safeops.guard(), context():
        assert (assign().tolist(), kinds()) == ([1, 5, 6], {"rewrite"})
