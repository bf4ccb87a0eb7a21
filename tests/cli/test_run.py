import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

import safeops
from safeops._cli import main
from safeops._cli import run as command
from safeops._core import settings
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


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Calls `safeops run` up to where it would become the job. Returns the job's words and its settings."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)

    def started(*words):
        jobs = []
        monkeypatch.setattr(command, "_become", lambda *job: jobs.append(job) or 0)
        assert main(["run", *words]) == 0
        [(job, os.environ)] = jobs
        os.chdir(ROOT)  # as a launcher may, before it starts its workers
        return job, settings.from_environment()

    return started


def test_each_setting_has_a_flag_that_means_what_its_keyword_does(started, tmp_path):
    (tmp_path / "mine").mkdir()
    values = {
        **{"mode": "skip", "devices": "cuda,npu", "fallback": "nms", "disable": "gather", "schedule": "hold"},
        **{"patches": "mine", "max_skips": "3", "max_skipped": "5%", "report": "r.jsonl", "dump": "dumps"},
        **{"native": "on", "trace": "nan", "gradients": "finite"},
    }
    assert set(values) == set(settings.TABLE)
    expected = settings.Settings(**settings.parse_options(values))
    flags = [word for name, value in values.items() for word in ("--" + name.replace("_", "-"), value)]
    assert started(*flags, "job") == (["job"], expected)


def test_a_flag_beats_its_variable_and_a_list_may_be_repeated(started):
    os.environ.update(SAFEOPS_MODE="defer", SAFEOPS_FALLBACK="take", SAFEOPS_TRACE="nan")
    _, got = started("--mode=debug", "--mode=Skip", "--fallback", "nms", "--fallback=gather", "--max_skips=4", "job")
    assert (got.mode, got.fallback, got.trace, got.max_skips) == ("skip", {"nms", "gather"}, "nan", 4)


def test_flags_after_the_command_are_the_jobs_own(started):
    job = ["job", "--mode", "train", "--d", "--max", "--version", "--", "--report"]
    assert started("--mode", "async", *job) == (job, settings.Settings(mode="async", native=mock.ANY))


def test_the_off_switch_beats_the_flags_and_says_so(started, capsys):
    os.environ["SAFEOPS_MODE"] = "off"
    assert started("--mode", "skip", "job")[1].mode == "off"
    assert "the flags are ignored" in capsys.readouterr().err


def test_a_wrong_flag_is_named_as_it_was_typed(capsys):
    assert main(["run", "--mode", "rase", "job"]) == 2
    assert "--mode: unknown value 'rase'. Did you mean 'raise'?" in capsys.readouterr().err


def test_a_flag_reaches_the_job():
    code = "import os; print(os.environ['SAFEOPS_MODE']); " + GUARDED
    assert output_of(run("--mode", "defer", sys.executable, "-c", code)).split() == ["defer", "True"]


@pytest.mark.parametrize(
    ("words", "said"), [(["--version"], f"safeops {safeops.__version__}\n"), (["run", "--help"], "--max-skipped SHARE")]
)
def test_the_command_describes_itself(capsys, words, said):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    assert said in capsys.readouterr().out


def test_a_death_by_signal_is_the_jobs_own():
    process = run(sys.executable, "-c", "import os, signal; os.kill(os.getpid(), signal.SIGBUS)")
    assert (process.returncode, process.stderr) == (-signal.SIGBUS, "")


COUNTS_SIGNALS = """
import os, signal, sys
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)  # it gets a byte for each delivery
signal.signal(int(sys.argv[1]), lambda *_: None)
print(os.getpid(), flush=True)
input()
sys.exit(len(os.read(reader, 100)))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the process", "to its group"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGXCPU])
def test_the_job_is_the_process_that_was_started_and_gets_each_signal_once(number, send):
    command = [sys.executable, "-m", "safeops", "run", sys.executable, "-c", COUNTS_SIGNALS, str(int(number))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        send(process.pid, number)
        process.communicate(b"\n", timeout=30)
    assert process.returncode == 1


def test_the_job_ignores_no_signal_that_it_would_not_have():
    command = ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    assert output_of(run(*command)) == subprocess.check_output(command, text=True)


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
