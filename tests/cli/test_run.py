import os
import signal
import subprocess
import sys

from tests.process import ROOT, environment, output_of, run_python

GUARDED = "import sys; print('safeops.auto' in sys.modules)"


def run(*command, **options):
    return run_python("-m", "safeops", "run", *command, **options)


def test_it_reaches_grandchildren_and_imports_nothing_heavy():
    child = "import subprocess, sys; print('numpy' in sys.modules, flush=True); "
    child += f"subprocess.run([sys.executable, '-c', {GUARDED!r}])"
    assert output_of(run(sys.executable, "-c", child)).split() == ["False", "True"]


def test_off_leaves_the_command_alone():
    assert output_of(run("--", sys.executable, "-c", GUARDED, SAFEOPS_MODE="off")) == "False\n"


def test_a_script_can_be_named_alone_and_keeps_its_flags_and_status(tmp_path):
    (tmp_path / "train.py").write_text(f"{GUARDED}; print(sys.argv[1:]); sys.exit(7)")
    process = run("train.py", "--help", "-x", cwd=tmp_path)
    assert (process.returncode, process.stdout) == (7, "True\n['--help', '-x']\n")


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = f"import sitecustomize; print(sitecustomize.MARK); {GUARDED}"
    process = run(sys.executable, "-c", code, PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]))
    assert output_of(process).split() == ["theirs", "True"]


def test_it_works_from_a_checkout_that_is_not_installed():
    assert output_of(run(sys.executable, "-c", GUARDED, cwd=ROOT, PYTHONPATH="")) == "True\n"


def test_a_wrong_call_exits_2():
    for process, said in [
        (run(), "needs a command"),
        (run("no-such-program"), "cannot run no-such-program"),
        (run(sys.executable, "-c", "print(1)", SAFEOPS_MODE="rase"), "Did you mean 'raise'"),
    ]:
        assert (process.returncode, process.stdout) == (2, "")
        assert said in process.stderr


def test_a_death_by_signal_points_to_doctor():
    process = run(sys.executable, "-c", "import os, signal; os.kill(os.getpid(), signal.SIGBUS)")
    assert process.returncode == 128 + signal.SIGBUS
    assert "killed by SIGBUS" in process.stderr
    assert "safeops doctor" in process.stderr


def test_a_schedulers_sigterm_reaches_the_command():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "safeops", "run", sys.executable, "-c", code]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == 9


def test_it_reaches_torchrun_workers(tmp_path):
    (tmp_path / "worker.py").write_text(
        "import os, torch\n"
        "try:\n"
        "    torch.zeros(3)[torch.tensor([3])]\n"
        "except IndexError as error:\n"
        "    open('rank' + os.environ['RANK'], 'w').write(type(error).__name__)\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    output_of(run(*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "worker.py", cwd=tmp_path))
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["BadIndexError"] * 2
