"""Every log in crashes/ gets a true answer, and so do the other logs of its kind."""

import re

import pytest

from safeops._core import catalog
from tests.doctor.answers import CRASHES, first_step, row

# log: words of its first fault, and of its op
ANSWERS = {
    "h200_assert_async": ("a condition that other code computed", "`_assert_async`"),
    "h200_bce": ("a probability", "`binary_cross_entropy`"),
    "h200_bernoulli": ("a probability", "`bernoulli`"),
    "h200_compiled_embedding": ("Inductor", "`embedding`"),
    "h200_compiled_index_put": ("Inductor", "`index_put`"),
    "h200_cross_entropy": ("a label", "`cross_entropy`"),
    "h200_embedding": ("an id", "`embedding`"),
    "h200_generate_after_overflow": ("overflows", "`multinomial`"),
    "h200_index": ("`x[i]`", "`index`"),
    "h200_index_add": ("adds to", "`index_add`"),
    "h200_index_copy": ("writes to", "`index_copy`"),
    "h200_index_put_accumulate": ("`index_put` when it accumulates", "`_assert_async`"),
    "h200_masked_scatter": ("the mask", "`masked_scatter`"),
    "h200_multi_margin": ("a label", "`multi_margin_loss`"),
    "h200_multinomial": ("the weights", "`multinomial`"),
    "h200_one_hot": ("an index", "`one_hot`"),
    "h200_poisson": ("a rate", "`poisson`"),
    "h200_repeat_negative": ("repeats is negative", "`repeat_interleave`"),
    "h200_scatter_add": ("an index", "`scatter_add`"),
    "h200_sparse_checked": ("CSR", "`sparse_compressed_tensor`"),
    "h200_static_cache_overflow": ("static cache", "`index_copy`"),
    "written_ascend_507057": ("vector core", "names none"),
    "written_ascend_gather_v3_with_code": ("Ascend's gather", "`gather`"),
    "written_ascend_inner_error": ("failed to launch", "aclnnCausalConv1d"),
    "written_graph_capture": ("cannot capture", "names none"),
    "written_inductor_assert_only": ("Inductor", "fused by torch.compile"),
    "written_mps_index": ("MPS", "`index`"),
    "written_mps_metal_assert": ("Metal", "MPSNDArrayGatherND"),
    "written_normal_std": ("`std` is negative or NaN", "`normal`"),
    "written_paddle_take_along_axis": ("take_along_axis", "`gather`"),
    "written_pyg_edge_index": ("`edge_index`", "`index_select`"),
    "written_rocm_hsa_exception": ("ROCm", "names none"),
    "written_xpu_assert_valid_input": ("indexing kernel", "`index`"),
}
NUMBERS = {
    "h200_compiled_embedding": "The value is not printed. The valid range is [0, 50).",
    "h200_compiled_index_put": "The value is not printed. The valid range is [0, 5).",
    "written_ascend_gather_v3_with_code": "The value was 64. The valid range is [0, 64). That is one past the end.",
    "written_inductor_assert_only": "The value is not printed. The valid range is [0, 512).",
    "written_mps_index": "The value was 41. The valid range is [0, 8).",
    "written_paddle_take_along_axis": "The value was 6. The valid range is [-6, 6). That is one past the end.",
    "written_pyg_edge_index": "The value was 5. The valid range is [0, 5). That is one past the end.",
}
# The H200's logs have their first step run, in test_advice.py.
FIRST_STEPS = {
    "written_ascend_507057": "`ASCEND_LAUNCH_BLOCKING=1 safeops run COMMAND`",
    "written_ascend_gather_v3_with_code": "`safeops run COMMAND`",
    "written_ascend_inner_error": "ASCEND_LAUNCH_BLOCKING=1",
    "written_graph_capture": "out of the captured code",
    "written_inductor_assert_only": "`safeops run COMMAND`",
    "written_mps_index": "`safeops run COMMAND`",
    "written_mps_metal_assert": "PYTHONFAULTHANDLER=1",
    "written_normal_std": "safeops run" if "normal" in catalog.OPS else "print the least",
    "written_paddle_take_along_axis": "`safeops run COMMAND`",
    "written_pyg_edge_index": "a row for every node",
    "written_rocm_hsa_exception": "`AMD_SERIALIZE_KERNEL=3 safeops run COMMAND`",
    "written_xpu_assert_valid_input": "`safeops run COMMAND`",
}
THREAD = "block: [0,0,0], thread: [1,0,0]"


@pytest.mark.parametrize("log", sorted(CRASHES.glob("*.log")), ids=lambda log: log.stem)
def test_a_log_gets_its_fault_its_op_its_assert_and_its_numbers(explain, log):
    fault, op = ANSWERS[log.stem]
    status, output = explain(log)
    assert status == 1
    assert fault in re.split(" (?:Fault|Quote|Op) ", output)[0]
    assert op in row(output, "Op")
    assert row(output, "Numbers") == NUMBERS.get(log.stem, "")
    if printed := re.search(r"(?:failed a|A)ssertion `.*", log.read_text()):
        assert row(output, "Quote").endswith(printed[0])
    if log.stem.startswith("written"):
        assert FIRST_STEPS[log.stem] in first_step(output)


@pytest.mark.parametrize("name", ["h200_bce", "h200_bernoulli", "h200_multinomial", "h200_poisson"])
def test_a_bad_probability_is_not_called_an_index_or_a_label(explain, name):
    assert not re.search("index|label", explain(CRASHES / f"{name}.log")[1])


def test_an_assert_is_no_proof_of_bad_input(explain):
    _, output = explain(CRASHES / "written_xpu_assert_valid_input.log")
    assert "no proof" in row(output, "Verdict")
    assert "If the input is valid and it still fails, set SAFEOPS_FALLBACK=index,index_put" in output
    assert "CUDA" not in output


def test_a_printed_value_that_is_in_range_is_doubted(explain):
    log = (CRASHES / "written_paddle_take_along_axis.log").read_text().replace("received [6]", "received [0]")
    assert "misprinted or the kernel is at fault" in row(explain(log)[1], "Numbers")


def test_a_capture_error_blames_the_call_and_not_the_end_of_the_capture(explain):
    assert "experts.py:14" in row(explain(CRASHES / "written_graph_capture.log")[1], "Line")


@pytest.mark.parametrize(
    ("log", "quote", "op"),
    [
        (f"/a/warp.cu:7: bend: {THREAD} Assertion `k < 9` failed.", "warp.cu:7, in bend: Assertion `k < 9`", "bend,"),
        (
            f"C:\\w\\warp.cu:7: void ns::bend<T, 2>(T *, int) [with T = float]: {THREAD} Assertion k < 9 failed.",
            "warp.cu:7, in bend: Assertion k < 9",
            "bend,",
        ),
        (f"[rank3]: /a/Warp.cu:7: operator(): {THREAD} Assertion `k` failed.", "Warp.cu:7: Assertion `k`", "Warp,"),
        (f"[CUDA_KERNEL_ASSERT] /a/w.cu:7: bend: {THREAD}: Assertion failed: `k`: k is 3", "`k`: k is 3", "bend,"),
        ("/a/w.hip:7: void bend(int): Device-side assertion `k' failed.", "w.hip:7, in bend: Device-side", "bend,"),
        ("/a/w.h:7: bend: global id: [1,0,0], local id: [1,0,0] Assertion `k` failed", "w.h:7, in bend", "bend,"),
        ("[ASSERT] /a/scatter_elements_v2.h:7: Assertion `(k)' bad k", "`(k)' bad k", "`scatter`"),
        ("Error: /p/gpu/embedding_kernel.cu:41 Assertion `id < N` failed. Bad id", "failed. Bad id", "`embedding`"),
        (f"/a/Loss.cu:7: nll_loss_forward_reduce_cuda_kernel_1d: {THREAD} Assertion `t < n`", "t < n", "`nll_loss`"),
        (f"/a/TensorTopK.cu:7: gatherTopK: {THREAD} Assertion `w < n` failed.", "w < n", "gatherTopK, a kernel"),
        (f"/a/GroupMMCommon.cuh:90: prepare: {THREAD} Assertion `offset <= n` failed.", "offset", "`_grouped_mm`"),
        (f"/a/MaxUnpooling.cu:7: k: {THREAD} Assertion `maxind >= 0` failed.", "maxind", "`max_unpool`"),
        (f"/a/SegmentReduce.cu:7: k: {THREAD} Assertion `lengths_data[i] >= 0` failed.", "lengths", "`segment_reduce`"),
    ],
)
def test_any_device_assert_is_quoted_and_named_by_its_file_or_function(explain, log, quote, op):
    status, output = explain(f"step 3\n{log}\nstep 4\n")
    assert status == 1
    assert quote in row(output, "Quote") and "step" not in row(output, "Quote")
    assert op in row(output, "Op")


def test_asserts_of_the_host_are_no_device_faults(explain):
    status, output = explain(
        "python: /a/b.h:12: int f(): Assertion `x > 0' failed.\n[rank0]: AssertionError: shape [1,2,3]\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )
    assert status == 0, output


def test_an_assert_outweighs_the_op_that_met_the_fault(explain):
    log = (CRASHES / "written_paddle_take_along_axis.log").read_text() + "  [operator < matmul > error]\n"
    assert row(explain(log)[1], "Op") == "`gather` or `scatter`"


@pytest.mark.parametrize(
    ("log", "fault", "step"),
    [
        ("RuntimeError: kernel, /t/c.cpp:18, index out of bounds: 0 <= tmp2 < 5L", "[0, 5)", "`safeops run COMMAND`"),
        ("CUDA error: capturing stream has unjoined work", "across streams", "wait_stream"),
        ("CUDA error: operation failed due to a previous error during capture", "901", "the first error"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)", "watchdog", "other ranks"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x1)", "ROCm", "AMD_SERIALIZE_KERNEL=3"),
        ("RuntimeError: HIP error: an illegal memory access was encountered", "outside its", "AMD_SERIALIZE_KERNEL=3"),
        ("backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)", "XPU", "SAFEOPS_MODE=debug"),
        ("RuntimeError: call aclnnGather failed, detail:EZ1001", "`gather`", "ASCEND_LAUNCH_BLOCKING=1"),
        ("call aclnnAdd failed, error code is 561103", "not installed", "ASCEND_LAUNCH_BLOCKING=1"),
        ("ACL stream synchronize failed, error code:507046", "in time", "other ranks"),
        ("RuntimeError: SyncStream failed for op aclnnIndexSelect", "`index_select`", "safeops run"),
        ("RuntimeError: Run task for graph:kernel_graph_1 error", "Ascend", "PYNATIVE_MODE"),
        ("    graph.replay()\nRuntimeError: CUDA error: device-side assert triggered", "710", "safeops run COMMAND"),
        ("call aclnnMm failed\nAclNN_Parameter_Error(EZ1001): no DT_INT8", "EZ1001: no DT_INT8", "cast its input"),
        ("NPU function error: copy, error code is 507001", "error code is 507001", "safeops run"),
        ("NPU function error: wait, error code is 107027", "capturing", "out of the captured code"),
        ("SyncStream] Sync default stream failed.", "MindSpore", "safeops run"),
        ("RuntimeError: Ascend kernel runtime initialization failed.", "cannot start", "doctor"),
        ("RuntimeError: NCCL error: invalid usage", "NCCL", "NCCL_DEBUG=WARN"),
        ("job.sh: line 3: 812 Aborted (core dumped) python train.py", "SIGABRT", "PYTHONFAULTHANDLER=1"),
        ("run.sh: line 2: 42 Abort trap: 6 python train.py", "SIGABRT", "PYTHONFAULTHANDLER=1"),
        ("Process finished with exit code -1073741819 (0xC0000005)", "not its own", "doctor"),
        ("AssertionError: Torch not compiled with CUDA enabled", "another device", "Install torch"),
        ("safeops.ConfigError: unknown setting 'mod'", "unknown setting 'mod'", "Correct"),
        ("ERROR: Package 'safeops' requires a different Python: 3.8.18 not in '>=3.9'", "too old", "environment"),
    ],
)
def test_each_kind_of_fault_has_its_own_first_step(explain, log, fault, step):
    status, output = explain(log)
    assert status == 1
    assert fault in output.partition(" Verdict ")[0] and step in first_step(output)


@pytest.mark.parametrize("error", ["reason=[hbm Multi-bit ECC error]", "uncorrectable ECC error encountered"])
def test_an_ecc_error_is_the_hardwares_whatever_else_failed(explain, error):
    _, output = explain(f"error code:507018, fault op_name=IndexPut\n{error}")
    assert "a fault of the hardware, and no guard helps" in output
    assert "another device" in first_step(output) and "safeops run" not in output and "Patch" not in output


def test_mode_skip_is_not_advised_to_a_job_that_it_could_not_save(explain):
    refusal = "safeops.BadIndexError: embedding: id 9 is outside [0, 5)\n"
    assert "SAFEOPS_MODE=skip" in explain(refusal)[1]
    assert "SAFEOPS_MODE=skip" not in explain(f"{refusal}  11 steps in a row were bad (SAFEOPS_MAX_SKIPS).")[1]


def test_a_timeout_gives_way_to_the_fault_that_caused_it(explain):
    _, output = explain("Watchdog caught collective operation timeout\n" + (CRASHES / "h200_bce.log").read_text())
    assert "safeops run" in first_step(output)


@pytest.mark.parametrize(
    ("path", "old"),
    [
        ("/opt/env/lib/python3.7/site-packages/a.py", "3.7"),
        (r"C:\Python38\lib\site-packages\a.py", "3.8"),
        ("/envs/python3.8/lib/python3.10/site-packages/a.py", None),
        ("/opt/env/lib/python3.9/site-packages/a.py", None),
    ],
)
def test_a_python_too_old_for_safeops_changes_the_advice(explain, path, old):
    _, output = explain(
        f'  File "{path}", line 1, in f\nRuntimeError: CUDA error: no kernel image is available for execution'
    )
    assert (f"The job ran Python {old}, where safeops does not install" in output) == bool(old)
    assert ("`safeops doctor --python PATH`" if old else "`safeops doctor`") in first_step(output)


def test_the_advice_follows_the_catalog(explain, monkeypatch):
    every = catalog.OPS
    monkeypatch.setattr(catalog, "OPS", {name: op for name, op in every.items() if name != "poisson"})
    _, output = explain(CRASHES / "h200_poisson.log")
    assert "does not guard" in output and "with its value" not in output
    monkeypatch.setattr(catalog, "OPS", every)
    _, output = explain(CRASHES / "h200_poisson.log")
    assert "does not guard" not in output and "`safeops run COMMAND`. Bad input is then refused" in output


def test_a_quoted_assert_cannot_reach_the_terminal(explain):
    _, output = explain(f"w.cu:7: bend: {THREAD} Assertion `a\x1bc\x07\x9b2J\u202eb` failed.")
    assert "w.cu:7" in row(output, "Quote") and output.isprintable()
