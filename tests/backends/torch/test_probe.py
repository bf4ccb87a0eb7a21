"""`safeops probe` on the simulated device."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import safeops
from safeops import _cli
from safeops._core import catalog
from safeops._core.policy import patches
from safeops._core.runtime.state import state
from safeops._doctor import child
from safeops._doctor.probe import patch_files, session, worker
from safeops._doctor.probe.kit import Row
from safeops._doctor.probe.torch_kit import KIT
from tests import warm
from tests.backends.torch.calls import CALLS, with_gradients
from tests.process import environment, run_python

# The probe runs with safeops off, or through remedies, which are Python on either path.
pytestmark = [pytest.mark.simulated, pytest.mark.portable, pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")]
COMPOSED = {"cross_entropy", "binary_cross_entropy_with_logits", "batched_nms"}  # no kernel of their own to break
SPARSE = ("sparse_coo_tensor", "sparse_compressed_tensor")  # the simulated device has no sparse tensors


def findings(output):
    return {op: kind for kind, op in re.findall(r"^(missing|faulting|wrong) +(\w+)", output, re.MULTILINE)}


class Exit(BaseException):
    pass


@pytest.fixture
def probe(simulate, monkeypatch, capsys):
    """The command, with each child run in this process on a revived device, which spares it importing torch."""

    def leave(_):
        raise Exit

    def run(*arguments, ops=None, **defects):
        npu = simulate(**defects)

        def run_child(code, _, job, folder, timeout, on_record):
            records = []

            def report(**record):
                records.append(json.loads(json.dumps(record)))
                on_record(records[-1])

            npu.reset()
            with monkeypatch.context() as patched, pytest.raises(Exit):
                patched.setattr(os, "_exit", leave)
                patched.setattr(sys, "path", list(sys.path))
                patched.setattr(KIT, "rows", [row for row in KIT.rows if ops is None or row.op in ops.split()])
                worker.Worker(session.Job(*json.loads(job)), folder, report).run()
            safeops.disable()
            return child.Outcome(0, False, "", "", tuple(records))

        with monkeypatch.context() as patched:
            patched.setattr(child, "run_python", run_child)
            status = _cli.main(["probe", *map(str, arguments)])
        npu.reset()
        output = capsys.readouterr()
        return subprocess.CompletedProcess(arguments, status, output.out, output.err)

    return run


@pytest.fixture
def vendor(monkeypatch):
    """`vendor(kernel, function)` passes a kernel's result and named arguments through `function`."""
    from safeops.testing._torch.host_call import Overload  # an old torch cannot import the simulated device

    own, changes = Overload.call, {}
    monkeypatch.setattr(
        Overload, "call", lambda op, named: changes.get(op.kernel, lambda x, _: x)(own(op, named), named)
    )
    return changes.__setitem__


def test_break_probe_load_and_the_job_runs_right(simulate, tmp_path):
    defects = {"missing": ["take"], "faulting": ["index_copy"], "wrong": ["index_put", "nll_loss"]}
    (tmp_path / "broken.py").write_text(f"import safeops.auto, safeops.testing\nsafeops.testing.simulate(**{defects})")
    done = run_python("-m", "safeops", "probe", "--import", "broken", "--write", "found", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert findings(done.stdout) == {op: kind for kind, ops in defects.items() for op in ops}
    assert re.search(r"torch on npu: \d+/\d+ gather", done.stderr)
    written = [patch for patch in patches.load([tmp_path / "found"]) if patch.path.parent == tmp_path / "found"]
    assert {patch.ops[0]: patch.remedy for patch in written} == {
        "take": "cpu",
        "index_copy": "cpu",
        "index_put": "rewrite",
        "nll_loss": "cpu",
    }
    assert {patch.requires for patch in written} == {(f"torch=={metadata.version('torch')}",)}

    def job(device):
        names = ("take", "index_copy_", "t[i, j] = v", "t[:, i]", "cross_entropy")
        return [with_gradients(CALLS[name].run(device, 1)) for name in names]

    expected = job("cpu")
    simulate(**defects)
    safeops.enable(patches=tmp_path / "found", disable="ascend-index-put")
    torch.testing.assert_close(job("npu"), expected)


@pytest.mark.thorough
def test_a_crash_and_a_hang_are_findings_and_the_probe_goes_on(tmp_path, monkeypatch, capsys):
    (tmp_path / "plug in.py").write_text(
        "import os, time\n"
        "from safeops.testing import simulate\n"
        "from safeops.testing._torch.host_call import Overload\n"
        "from safeops._doctor.probe.torch_kit import KIT\n"
        "simulate()\n"
        "KIT.rows = [row for row in KIT.rows if row.op in ('nonzero', 'one_hot', 'take', 'multinomial')]\n"
        "own, ends = Overload.call, {'aten::nonzero': os.abort, 'aten::multinomial': lambda: time.sleep(600)}\n"
        "Overload.call = lambda op, named: ends.get(op.kernel, lambda: own(op, named))()\n"
        "from safeops._doctor.probe.inquiry import Inquiry\n"
        "Inquiry._culprits = lambda self, suspects: dict.fromkeys(suspects, [])  # each would cost another process\n"
    )
    monkeypatch.setattr(session, "CASE_SECONDS", 4.0)
    monkeypatch.setattr(sys, "executable", warm.python(environment()))
    assert _cli.main(["probe", "--device", "Ascend:0", "--import", str(tmp_path / "plug in.py")]) == 1
    output = capsys.readouterr().out
    assert findings(output) == {"nonzero": "faulting", "multinomial": "faulting"}
    assert re.search(r"(?s)the process (was killed by SIGABRT|.*abort).*cpu works.*hung.*cpu works.*2 ops are", output)


def test_a_healthy_device_passes_every_guarded_op(probe, tmp_path):
    done = probe("--write", tmp_path)
    safeops.enable()
    guarded = {op for framework, op in state.status if framework == "torch" and op in catalog.OPS}
    assert {row.op for row in KIT.rows} == guarded - {"schedule"}
    assert (done.returncode, list(tmp_path.iterdir())) == (0, [])
    sound = f"torch on npu: no defect found; {len(guarded - {'schedule', *SPARSE})} ops are sound"
    assert re.fullmatch(rf"skipped .*: {', '.join(SPARSE)}\n{sound}.*\n", done.stdout)


@pytest.mark.parametrize(
    ("defect", "culprit", "innocent"),
    [
        ("faulting", "index_put", "index"),
        ("missing", "index_put", "index"),
        ("wrong", "index", "index_put"),
        ("missing", "scatter_add", "gather"),
        ("wrong", "nms", "batched_nms"),
    ],
)
def test_an_op_is_not_blamed_for_one_that_it_calls(probe, defect, culprit, innocent):
    done = probe(ops=f"{culprit} {innocent}", **{defect: [culprit]})
    assert findings(done.stdout) == {culprit: defect}
    assert f"affects: {innocent}, which needs no patch" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["missing", "faulting", "wrong"])
@pytest.mark.parametrize("op", sorted({row.op for row in KIT.rows} - {*COMPOSED, *SPARSE}))
def test_each_broken_kernel_alone_is_blamed_and_cured(probe, op, defect):
    done = probe(**{defect: [op]})
    # An assert has no result to get wrong. The kernel of `repeat_interleave` makes an index, and a wrong one faults.
    when_wrong = {"_assert_async": {}, "repeat_interleave": {op: "faulting"}} if defect == "wrong" else {}
    assert findings(done.stdout) == when_wrong.get(op, {op: defect})
    assert "none works" not in done.stdout


@pytest.mark.parametrize(
    ("variant", "is_hit"),
    [
        ("float16", lambda x, i: x.dtype == torch.float16),
        ("int32 indices", lambda x, i: i.dtype == torch.int32),
        ("duplicates", lambda x, i: len(i.unique()) < len(i)),
        ("non-contiguous", lambda x, i: not x.is_contiguous()),
        ("empty", lambda x, i: not len(i)),
        ("large", lambda x, i: len(i) > 20_000),
    ],
)
def test_a_defect_in_one_kind_of_input_is_found(probe, vendor, variant, is_hit):
    vendor(
        "aten::index_select",
        lambda result, named: named["self"][:1] + 1 if is_hit(named["self"], named["index"]) else result,
    )
    output = probe(ops="index_select").stdout
    assert findings(output) == {"index_select": "wrong"}
    assert re.search(rf"case: .*{variant}", output)


def test_a_wrong_gradient_is_found(probe):
    output = probe(ops="embedding", wrong=["aten::embedding_dense_backward"]).stdout
    assert re.search(r"(?s)wrong +embedding.*backward.*in the gradient.*cpu works", output)


def test_a_dtype_that_the_device_lacks_is_no_defect(probe, vendor):
    def only_single(result, _):
        if result.dtype != torch.float32:
            raise NotImplementedError("no kernel")
        return result

    vendor("aten::take", only_single)
    assert probe(ops="take").returncode == 0


def test_a_rewrite_that_rests_on_a_broken_kernel_gives_way_to_the_cpu(probe):
    output = probe(ops="index_put", wrong=["index_put", "put"]).stdout
    assert "cpu works (SAFEOPS_FALLBACK=index_put)" in output


def test_no_patch_is_written_if_no_remedy_works(probe, tmp_path):
    done = probe("--write", tmp_path, ops="ctc_loss", wrong=["_log_softmax"])
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "none works" in done.stdout


@pytest.mark.parametrize(
    ("device", "is_hit", "status", "line"),
    [
        ("npu", lambda x: True, 0, "warning +take"),
        ("cpu", lambda x: not x.is_contiguous(), 0, "warning +take .*non-contiguous"),
        ("cpu", lambda x: True, 1, "wrong +take"),
    ],
)
def test_what_the_cpu_fails_too_is_not_blamed_on_a_device(probe, monkeypatch, device, is_hit, status, line):
    row = Row("take", "take", lambda x, i: x.take(i) + is_hit(x))
    monkeypatch.setattr(KIT, "rows", [row])
    done = probe("--device", device)
    assert done.returncode == status
    assert re.match(line, done.stdout)


def test_a_different_file_is_never_overwritten(probe, tmp_path):
    mine = tmp_path / "torch-npu-take.toml"
    mine.write_text("mine")
    for action in ("written beside torch-npu-take.toml", "already there"):
        assert action in " ".join(probe("--write", tmp_path, ops="take", wrong=["take"]).stdout.split())
    assert mine.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["torch-npu-take-2.toml", mine.name]


def test_patches_are_pinned_to_the_plug_in_and_lapse_when_it_changes(tmp_path, monkeypatch):
    record = tmp_path / "torch_npu-0.dist-info" / "METADATA"
    record.parent.mkdir()
    record.write_text("Name: torch_npu\nVersion: 2.1.0.post3\n")
    monkeypatch.syspath_prepend(tmp_path)
    requires = patch_files.requirements(patch_files.pins("torch", "npu", ["wrapt"]), "nms")
    assert [pin.partition("==")[0] for pin in requires] == ["torch-npu", "torch", "torchvision", "wrapt"]
    path, _ = patch_files.save(tmp_path, "nms", patch_files.text("torch", "npu", "nms", "cpu", "Broken", requires))
    assert patches.read(path).unmet is None
    record.write_text("Name: torch_npu\nVersion: 2.1.0.post4\n")
    assert "found 2.1.0.post4" in patches.read(path).unmet


def test_a_machine_with_only_a_cpu_is_told_so(probe, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    done = probe()
    assert done.returncode == 0
    assert "torch sees only the CPU, so nothing was probed" in done.stdout


def test_a_device_that_cannot_copy_is_sent_to_doctor(probe):
    done = probe(missing=["_copy_from"])
    assert (done.returncode, findings(done.stdout)) == (1, {})
    assert re.search(r"(?s)starting npu failed.*safeops\s+doctor", done.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "npu:7"], "there is no npu:7 in torch"),
        (["--device", "meta"], "there is no meta in torch"),
        (["--device", "npu:x"], "expected a name such as"),
        (["--import", "no_such_plug_in"], "No module named 'no_such_plug_in'"),
        (["--import", "absent.py"], "--import absent.py failed with FileNotFoundError"),
        (["--write", __file__], "cannot make the folder"),
    ],
)
def test_a_wrong_call_exits_with_2(probe, arguments, message):
    done = probe(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
