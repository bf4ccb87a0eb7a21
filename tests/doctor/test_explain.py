"""From a log to the next step. The logs in logs/ were written for these tests, in the vendors' wording."""

import subprocess
import sys
from pathlib import Path

import pytest

from safeops._core import catalog
from safeops._doctor.logs import blame, faults
from tests.doctor.answers import first_step
from tests.process import environment, run_script

LOGS = Path(__file__).with_name("logs")


def test_index_put_on_ascend_leads_to_its_patch(explain):
    status, output = explain(LOGS / "ascend-index-put.log")
    assert status == 1
    assert "507018: a kernel on the AI CPU faulted" in output
    assert "IndexPut, which safeops calls `index_put`" in output
    assert "/data/检测/utils/loss.py:618, in __call__ t[range(n), selected_tcls] = self.cp" in output
    assert "Trust the op" in output and "Do not trust the line" in output
    assert "safeops run" in first_step(output) and "ascend-index-put" in first_step(output)
    assert "SAFEOPS_FALLBACK=index_put" in output


def test_a_gather_in_a_schedule_leads_to_the_schedule_guard(explain):
    status, output = explain(LOGS / "mindspore-schedule.log")
    assert status == 1
    assert "507011" in output and "callbacks.py:141" in output
    assert "GatherV2 (`gather`), which safeops guards here as `schedule`" in output
    assert "safeops run" in first_step(output)
    assert "SAFEOPS_SCHEDULE=hold" in output


def test_a_gather_outside_a_schedule_is_only_a_gather(explain):
    _, output = explain("retcode: 507011\nDump node (Default/net/GatherV2-op3) task error")
    assert "SAFEOPS_FALLBACK=gather" in output and "SAFEOPS_SCHEDULE" not in output


def test_error_719_at_nms_leads_to_the_ops_before_it(explain):
    status, output = explain(LOGS / "paddle-nms.log")
    assert status == 1
    assert "multiclass_nms3, which safeops calls `multiclass_nms`" in output
    assert "NMS is likely innocent" in output
    assert r"E:\跟踪\ppdet\modeling\ops.py:714" in output
    assert "Patch paddle-windows-nonzero" in output
    assert "SAFEOPS_FALLBACK=nonzero,masked_select,multiclass_nms" in first_step(output)


def test_a_compiled_step_that_names_no_op_leads_to_doctor_then_safe_loss(explain):
    status, output = explain(LOGS / "ascend-compiled-step.log")
    assert status == 1
    assert "Op The log names none." in output and "trainer_factory.py:366" in output
    assert "safeops doctor" in first_step(output)
    assert "safe_loss" in output and "Patch" not in output


def test_sigbus_in_cudnn_leads_to_doctor(explain):
    status, output = explain(LOGS / "paddle-cudnn-sigbus.log")
    assert status == 1
    assert "SIGBUS" in output and "died on entering cuDNN" in output
    assert "safeops doctor" in first_step(output)


def test_sigbus_in_a_data_loader_leads_to_shared_memory(explain):
    _, output = explain("Unexpected bus error. This might be caused by insufficient shared memory.\nBus error")
    assert "/dev/shm" in first_step(output) and "doctor" not in output


@pytest.mark.parametrize(
    ("condition", "op"),
    [
        ("srcIndex < srcSelectDimSize", "embedding"),
        ('ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"', "embedding"),
        ('index >= -sizes[i] && index < sizes[i] && "index out of bounds"', "index_put"),
        ('-sizes[i] <= index && index < sizes[i] && "index out of bounds"', "index_put"),
        ('idx_dim >= 0 && idx_dim < index_size && "index out of bounds"', "gather"),
        ("t >= 0 && t < n_classes", "cross_entropy"),
        ("input_val >= zero && input_val <= one", "binary_cross_entropy"),
        ("probability tensor contains either `inf`, `nan` or element < 0", "multinomial"),
    ],
)
def test_an_assert_names_its_op_however_far_away_the_traceback_is(explain, condition, op):
    flood = f"Kernel.cu:92: operator(): block: [0,0,0], thread: [1,0,0] Assertion `{condition}` failed.\n" * 9000
    traceback = 'Traceback (most recent call last):\n  File "fit.py", line 7, in step\n    loss.item()\n'
    status, output = explain(flood + traceback + "RuntimeError: CUDA error: device-side assert triggered\n")
    assert status == 1
    assert f"`{op}`" in output and "fit.py:7, in step loss.item()" in output
    assert "Trust the op" in output and "Do not trust the line" in output


@pytest.mark.parametrize(
    ("log", "name", "step"),
    [
        ("ExternalError: Cuda error(719)", "CUDA error 719", "safeops run"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "CUDA error 700", "safeops run"),
        ("CUDA error: no kernel image is available for execution on the device", "error 209", "doctor"),
        ("OSError: (External) CUDA error(35)", "CUDA error 35", "doctor"),
        ("CUDA error 222", "CUDA error 222", "doctor"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "out of memory", "smaller batches"),
        ("RuntimeError: CUDA error: something new", "A CUDA error", "safeops run"),
        ("NPU function error: copy, error code is 507035", "vector core", "safeops run"),
        ("执行失败,错误码\uff1a507015", "AI Core", "safeops run"),
        ("rtStreamSynchronize fail, ret: 0x7BC8A", "507018", "safeops run"),
        ("RuntimeError: operator torchvision::nms does not exist", "torchvision", "doctor"),
        ("job.sh: line 3: 812 Bus error python train.py", "SIGBUS", "doctor"),
        ("safeops.ScheduleError: step 12", "schedule", "SAFEOPS_SCHEDULE=hold"),
    ],
)
def test_one_line_is_enough(explain, log, name, step):
    status, output = explain(log)
    assert status == 1
    assert name in output.partition(" Op ")[0] and step in first_step(output)


def test_numbers_and_near_misses_in_a_healthy_log_are_not_faults(explain):
    status, output = explain(
        "step 507018/600000 loss 0.719 cuda:0 719 img/s, error 710, error rate 0.507011, result=507018\n"
        "mean squared error: 507018; max CUDA error: 2e-05; CUDA error 7190; error code 0; retcode: 5070181\n"
        "<Net object at 0x7bc8a3f10d90> ret: 0x7bc8a3f10d90 commit AE39999: run-E39999 saved\n"
        "D-Bus error ignored; Modbus error; handlers set for SIGBUS, SIGSEGV; 字段错误已修复\n"
        "ops: IndexPut GatherV2 multiclass_nms3 cudnnGetVersion _IteratorLearningRate\n"
    )
    assert status == 0, output
    assert "No accelerator fault" in output


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (  # a launcher's prefix on every line
            '[rank1]: Traceback (most recent call last):\n[rank1]:   File "a.py", line 3, in f\n'
            "[rank1]:     x[i] = 1\n[rank1]: RuntimeError: CUDA error: unspecified launch failure\n",
            "Line a.py:3, in f x[i] = 1 Verdict",
        ),
        (  # an error that the job survived comes first
            'Traceback (most recent call last):\n  File "old.py", line 1, in f\n    g()\nKeyError: 1\n'
            'Aicpu kernel execute failed\nTraceback (most recent call last):\n  File "new.py", line 2, in g\n'
            "    h()\nRuntimeError: copy failed\n",
            "Line new.py:2, in g h() Verdict",
        ),
        (  # faulthandler lists the innermost frame first
            "Fatal Python error: Segmentation fault\n\nCurrent thread 0x1 (most recent call first):\n"
            '  File "/usr/lib/python3.9/ctypes/__init__.py", line 9 in load\n'
            '  File "inner.py", line 5 in f\n  File "outer.py", line 8 in <module>\n',
            "Line inner.py:5, in f Verdict",
        ),
        (
            "RuntimeError   Traceback (most recent call last)\nCell In[4], line 2\n----> 2 net(x)\n"
            "File /env/site-packages/torch/nn/modules/module.py:1501, in Module._call_impl(self)\n"
            "RuntimeError: CUDA error: device-side assert triggered\n",
            "Line Cell In[4]:2 net(x) Verdict",
        ),
    ],
)
def test_the_users_line_is_found_in_each_kind_of_traceback(explain, log, line):
    assert line in explain(log)[1]


def test_a_real_error_from_torch_is_explained(explain, tmp_path):
    source = """\
        import torch
        torch.nn.Embedding(4, 2)(torch.tensor([4]))
    """
    status, output = explain(run_script(tmp_path, source).stderr)
    assert status == 1
    assert "`embedding`" in output and "train.py:2, in <module>" in output


def test_a_users_patch_is_matched_by_its_symptom(explain, tmp_path, monkeypatch):
    log = "worker 3: 累加 Kernel\n hung"
    assert explain(log)[0] == 0
    (tmp_path / "slow-sum.toml").write_text(
        'summary = "cumsum hangs"\nframework = "torch"\nops = ["aten::cumsum"]\ndevices = ["npu"]\n'
        'remedy = "cpu"\nsymptoms = ["累加 kernel hung"]\n',
        encoding="utf-8",
    )
    monkeypatch.setenv("SAFEOPS_PATCHES", str(tmp_path))
    status, output = explain(log)
    assert status == 1
    assert "slow-sum: cumsum hangs. With safeops on, it runs aten::cumsum on the CPU" in output


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        ("aclnnIndexPutImpl", "index_put"),
        ("aclnnInplaceScatter", "scatter"),
        ("GatherV2_2b1c5c8f0a9e4d7788aa_high_precision_9001", "gather"),
        ("gather_nd_grad", "gather_nd"),
        ("lookup_table_v2", "embedding"),
        ("where_index", "nonzero"),
        ("MatMulV2", None),
    ],
)
def test_vendors_kernel_names_become_safeops_names(kernel, op):
    assert blame.Op(kernel, True).safeops_name == op


def test_the_tables_name_only_ops_and_faults_that_exist():
    labels = {*faults.KINDS, *(fault.name for fault in faults.faults())}
    assert {fault.kind for fault in faults.faults()} <= set(faults.KINDS)
    assert {label for cause in faults.causes() for label in cause.faults} <= labels
    # A check's row may name an op that has no guard, which the advice then allows for.
    ops = {op for row in (*faults.faults(), *faults.causes()) if row not in faults.input_checks() for op in row.ops}
    assert ops | set(faults.kernel_ops().values()) <= set(catalog.OPS)


def test_control_characters_never_reach_the_terminal(tmp_path):
    log = (
        'Traceback (most recent call last):\n  File "a\x1b]0;title\x07\x9b2J\u202e.py", line 1, in f\n'
        "    x\x1bc\x08\x7f\x1b[2J = 1\nRuntimeError: CUDA error: unspecified launch failure\n"
    )
    command = [sys.executable, "-m", "safeops", "explain"]
    process = subprocess.run(command, input=log.encode(), capture_output=True, env=environment())
    assert (process.returncode, process.stderr) == (1, b"")
    output = process.stdout.decode()
    assert ".py:1, in f" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_what_is_not_a_readable_log_is_a_wrong_call(explain, tmp_path):
    (tmp_path / "screen.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(64))
    (tmp_path / "log.gz").write_bytes(b"\x1f\x8b" + bytes(64))
    problems = {"absent": "No such file", "": "cannot be read", "screen.png": "a picture", "log.gz": "damaged"}
    for name, problem in problems.items():
        status, output = explain(tmp_path / name)
        assert status == 2
        assert problem in output
