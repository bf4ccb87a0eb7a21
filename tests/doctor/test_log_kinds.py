"""What `explain` must get right for every log of a kind. The logs here are model-written."""

import re

import pytest

from safeops._doctor.logs import faults
from safeops._doctor.logs.advice import diagnose
from tests.doctor.answers import first_step, row
from tests.evidence.kit import PRELUDE
from tests.process import run_script

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered\n"
THREAD = "block: [0,0,0], thread: [1,0,0]"
SITE = "/env/lib/python3.12/site-packages"
PADDLE_ID = "Error: ../paddle/phi/kernels/gpu/embedding_kernel.cu:41 Assertion `id < N` failed. "
PADDLE_ID += "Id should smaller than 512 but received an id value: {}."


def traceback(*frames):
    lines = [f'  File "{file}", line 7, in run\n    {source}\n' for file, source in frames]
    return 'Traceback (most recent call last):\n  File "fit.py", line 3, in step\n    net(x)\n' + "".join(lines)


@pytest.mark.parametrize(
    ("log", "kernel"),
    [
        (traceback((f"{SITE}/warp/ops.py", "out = warp_cuda.bend(x)")), "warp_cuda.bend, a kernel of warp"),
        (traceback((f"{SITE}/warp/ops.py", "out = native.bend_fwd(x)")), "native.bend_fwd, a kernel of warp"),
        (traceback(("layers.py", "y = _C.bend(x)")), "_C.bend, a kernel"),
        (
            traceback(("layers.py", "torch.ops.warp_ops.bend(x)"), (f"{SITE}/torch/_ops.py", "return self._op(*args)")),
            "warp_ops.bend, a kernel of warp_ops",
        ),
        (
            traceback(
                (f"{SITE}/warp/ops.py", "_bend[lambda meta: (n,)]("),
                (f"{SITE}/triton/runtime/autotuner.py", "timings = bench()"),
                (f"{SITE}/torch/cuda/__init__.py", "return torch._C._cuda_synchronize()"),
            ),
            "_bend, a Triton kernel of warp",
        ),
        (f"{SITE}/warp/ops.py:9: _bend: {THREAD} Assertion `k < n` failed.\n", "_bend, a Triton kernel of warp"),
        (f"/tmp/b/warp/csrc/gather.cu:9: gather: {THREAD} Assertion `k` failed.\n", "gather, a kernel of warp"),
        ("GPUassert: misuse C:\\b\\warp\\src\\bend.cu 12\n", "A kernel of warp (bend.cu:12)"),
    ],
)
def test_a_kernel_that_no_table_lists_is_named_and_gets_no_promise_of_a_guard(explain, log, kernel):
    _, output = explain(log + ILLEGAL)
    assert row(output, "Kernel").startswith(kernel), output
    assert "safeops run" not in output and "SAFEOPS_FALLBACK" not in output


@pytest.mark.parametrize("source", ["total = loss.item()", "torch.cuda.synchronize()", "y = x.sort(dim=-1)"])
def test_a_library_that_only_met_the_fault_is_named_but_not_blamed(explain, source):
    _, output = explain(traceback((f"{SITE}/vllm/sampler.py", source)) + ILLEGAL)
    assert row(output, "Library").startswith("vLLM") and "Trust neither" in output


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (traceback(("/tmp/torchinductor_me/ab/cab.py", "go()"), ("<eval_with_key>.3", "go()")), "fit.py:3, in step"),
        (traceback(("/opt/vllm/vllm/runner.py", "go()")), "fit.py:3, in step"),
        (
            f'Traceback (most recent call last):\n  File "{SITE}/pool/work.py", line 1, in run\n    go()\n{ILLEGAL}'
            + traceback(),
            "fit.py:3, in step",
        ),
        (
            'Traceback (most recent call last):\n  File "/env/bin/yolo", line 8, in <module>\n    main()\n'
            f'  File "{SITE}/yolo/loss.py", line 5, in loss\n    y = x[i]\n',
            f"{SITE}/yolo/loss.py:5, in loss (the traceback has only library code)",
        ),
        (
            "<ipython-input-4-ab12> in <cell line: 2>()\n      1 x = 1\n----> 2 net(x)\n\n"
            f"{SITE}/torch/nn/module.py in forward(self)\n---> 90 return go()\n",
            "<ipython-input-4-ab12>:2, in <cell line: 2> net(x)",
        ),
        (
            "[rank0]: │ /srv/a/long/path/tr │\n[rank0]: │ ain.py:12 in step   │\n[rank0]: │   11 │ x = 1        │\n"
            f"[rank0]: │ ❱ 12 │ net(x)       │\n[rank0]: │ {SITE}/torch/a.py:5 in go │\n",
            "/srv/a/long/path/train.py:12, in step net(x)",
        ),
        (f"tests/test_net.py:8: in test_step\n    net(x)\n{SITE}/torch/a.py:5: in go\n", "tests/test_net.py:8"),
        (
            f"The function call stack:\nIn file {SITE}/mindspore/nn/a.py:5/  go()/\n"
            "In file /srv/net.py:21/  y = t[i]/\nIn file /srv/train.py:9/  net(x)/\n",
            "/srv/net.py:21 y = t[i]",
        ),
    ],
    ids=["generated", "checkout", "worker", "console script", "old IPython", "Rich", "pytest", "MindSpore"],
)
def test_the_users_line_is_found(explain, log, line):
    assert row(explain(log + ILLEGAL)[1], "Line").startswith(line)


def test_the_users_line_is_given_even_if_its_error_is_unknown(explain):
    flood = f"Loss.cu:7: k: {THREAD} Assertion `t < n` failed.\n" * 3000
    assert "fit.py:3" in row(explain(flood + traceback() + "EngineDeadError: gone")[1], "Line")
    status, output = explain(traceback() + "KeyError: 'x'")
    assert status == 0 and "fit.py:3" in output


def sanitized(at, address="7f0000000000 is out of bounds", nearest=""):
    lines = ["Invalid __global__ write of size 4 bytes", f"    at {at}", f"    Address 0x{address}", nearest]
    return "".join(f"========= {line}\n" for line in lines)


def beyond(distance, size):
    return f"    and is {distance:,} bytes after the nearest allocation at 0x7e0000000000 of size {size:,} bytes"


@pytest.mark.parametrize(
    ("log", "cause", "kernel"),
    [
        (sanitized("bend+0x10 in /a/w.py:9", nearest=beyond(2**29, 2**31 + 1)), "32-bit offset overflowed", "w.py:9"),
        (sanitized("0x10 in /a/w.cu:9:bend(int)", nearest=beyond(2**29, 2**31)), "a wild index", "bend"),
        (sanitized("0x10 in void w::bend<float>(float*)", nearest=beyond(5, 2**33)), "just out of range", "of w"),
        (sanitized("bend(int)+0x10", "40 is out of bounds"), "null pointer", "bend"),
        (sanitized("bend(int)+0x10", "7f0000000002 is misaligned"), "the middle of a tensor", "bend"),
    ],
)
def test_the_sanitizers_address_gives_the_likely_cause(explain, log, cause, kernel):
    _, output = explain(log + ILLEGAL)
    assert cause in row(output, "Verdict") and kernel in row(output, "Kernel")


def test_the_sanitizer_in_one_of_torchs_kernels_leads_to_its_guard(explain):
    _, output = explain(sanitized("0x10 in void at::native::<unnamed>::index_put_kernel<float>(int)"))
    assert "`index_put`" in row(output, "Op") and "`safeops run COMMAND`" in first_step(output)


@pytest.mark.parametrize(
    ("xids", "words"),
    [([31], "not mapped"), ([43, 13], "an exception"), ([31, 45, 48], "ECC"), ([119], "firmware"), ([311], "not know")],
)
def test_the_gravest_xid_leads(explain, xids, words):
    _, output = explain("".join(f"[9.1] NVRM: Xid (PCI:0000:3b:00): {xid}, pid=7, name=python\n" for xid in xids))
    assert words in re.split(" (?:Fault|Quote) ", output)[0] and "name=python" in row(output, "Quote")


def test_a_clean_sanitizer_run_and_other_xids_are_no_faults(explain):
    assert explain("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\nmaxid: 31, txid=79\n")[0] == 0


def steps_of_every_fault(context):
    samples = [fault.texts[0] if fault.texts else f"error code:{fault.code}" for fault in faults.faults()]
    samples += [f"NVRM: Xid (PCI:0): {fault.xids[0]}," for fault in faults.faults() if fault.xids]
    samples += [PADDLE_ID.format(2**62), "CUDA error(719) [operator < multiclass_nms3 > error]"]
    logs = (sample.replace("{n}", "1").replace("{...}", "x") + f"\n{context}" for sample in samples)
    return " ".join(step for log in logs for step in diagnose([log], ()).steps)


@pytest.mark.parametrize("framework", ["paddle/phi", "mindspore/ccsrc"])
def test_no_step_for_another_framework_needs_torch(framework):
    for_torch = r"TORCH_\w+|torch\.\w+|aten::|ASCEND_LAUNCH_BLOCKING"
    assert len(set(re.findall(for_torch, steps_of_every_fault("")))) >= 5
    assert re.findall(for_torch, steps_of_every_fault(f"at {framework}/a.cc\n" * 3)) == []


def test_no_step_tells_a_job_that_ran_under_safeops_to_run_under_it(tmp_path):
    real = run_script(tmp_path, f"{PRELUDE}suspect()").stderr
    assert "safeops run" in steps_of_every_fault("")
    assert "safeops run" not in steps_of_every_fault(real)


@pytest.mark.parametrize(
    ("sign", "was_on"),
    [
        ("+ safeops run --mode skip python train.py", True),
        (f'  File "{SITE}/safeops/_core/runtime/pipeline.py", line 1, in run', True),
        ("+ safeops run python a.py\nsafeops run: /old/python is not guarded: No module named 'wrapt'", False),
        ("Successfully installed safeops-0.1.0", False),
    ],
)
def test_safeops_is_known_to_have_been_on_from_anywhere_in_the_log(explain, sign, was_on):
    _, output = explain(f"{sign}\n" + "step\n" * 30_000 + ILLEGAL)
    assert ("safeops run" not in output) == was_on and "CUDA_LAUNCH_BLOCKING=1" in first_step(output)


def test_a_step_that_needs_eager_code_says_how_to_get_it(explain):
    assert "--enforce-eager" in first_step(explain(traceback(("a.py", "graph.replay()")) + ILLEGAL)[1])
    _, output = explain(traceback(("/tmp/torchinductor_me/c.py", "flex_attention(q)")) + ILLEGAL)
    assert "TORCH_COMPILE_DISABLE" not in output and "take `torch.compile` off" in output


@pytest.mark.parametrize("between", ["\n", " ", ""], ids=["lines", "spaces", "nothing"])
@pytest.mark.parametrize(
    "line", [PADDLE_ID.format(600), f"../aten/src/ATen/Loss.cu:7: k: {THREAD} Assertion `t < n` failed."]
)
def test_a_repeated_assert_is_quoted_once(explain, line, between):
    assert row(explain(between.join([line] * 5))[1], "Quote") == row(explain(line)[1], "Quote")


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("Id should no less than 0 but received an id value: -1.", "The value was -1. It must be at least 0."),
        ("label expected >= 0 and < 2, or == 255, but got 89.", "The value was 89. The valid range is [0, 2)."),
        ("It must be in range [-3, 3), but received 7", "The value was 7. The valid range is [-3, 3)."),
        ("It must be in [0, 9], but got 12", "The value was 12. The valid range is [0, 10)."),
        ("It should be less than 40", "The value is not printed. The valid range is [0, 40)."),
    ],
)
def test_the_bound_is_quoted_in_any_wording(explain, words, numbers):
    assert row(explain(f"Error: /p/a.cu:1 Assertion `k` failed. {words}")[1], "Numbers") == numbers


@pytest.mark.parametrize(
    ("message", "op"),
    [
        ("For 'GatherD', the value of 'index' must be in [0, 4), but got: 9", "gather"),
        ("got error label! label[index] must <= class_num, but got label[index] = 9 and class_num = 4", "cross"),
        ("Input(index[-1)] has wrong value, it is [9]\n [Hint: Expected i<n, but received i:9 >= n:4.]", "gather_nd"),
        ("Variable value (input) of OP(embedding) expected >= 0 and < 4, but got 9.", "embedding"),
        ("IndexError: index 9 is out of bounds for dimension 0 with size 4", "index"),
    ],
)
def test_a_frameworks_own_check_on_the_host_gives_its_op_and_numbers(explain, message, op):
    _, output = explain(message)
    assert f"`{op}" in row(output, "Op") and row(output, "Numbers") == "The value was 9. The valid range is [0, 4)."


@pytest.mark.parametrize(("value", "is_garbage"), [(151_643, False), (-100, False), (2**30, True), (-(2**63), True)])
def test_only_a_huge_id_is_called_garbage(explain, value, is_garbage):
    _, output = explain(PADDLE_ID.format(value))
    assert ("garbage memory" in output, "added tokens" in output) == (is_garbage, not is_garbage)
