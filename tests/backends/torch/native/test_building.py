"""The build and its cache, in processes that have not loaded the library."""

import json
import shutil

import pytest

from safeops._backends.torch.native.cache import Cache
from tests.process import output_of, run_python, run_script

pytestmark = pytest.mark.thorough

# Each child enables safeops, and prints which checks it got. They start from one import of torch, to save time.
RANKS = """
import os, sys, torch, safeops
from safeops._backends.torch.native import activation
from safeops._core.runtime.state import state

exec(sys.argv[2])
for rank in range(int(sys.argv[1])):
    if not os.fork():
        safeops.enable()
        safeops.enable(mode="defer")
        safeops.enable()
        try:
            torch.zeros(3).put(torch.tensor([3]), torch.ones(1))
        except safeops.BadIndexError:
            os.write(1, f"{state.status['torch', 'native checks'] or 'native'}\\n".encode())
        os._exit(0)
for rank in range(int(sys.argv[1])):
    os.wait()
"""
WITH_GPU = "activation._has_accelerator = lambda: True"


@pytest.fixture
def machine(tmp_path):
    """Starts ranks with a cache of their own. Its compiler notes each run, and copies the suite's library."""

    class Machine:
        folder = tmp_path / "cache" / "safeops" / Cache().folder.name
        built = Cache().sound_library()

        def compile_with(self, command):
            (tmp_path / "c++").write_text(f'#!/bin/sh\necho >>"{tmp_path}/runs"\nfor out; do :; done\n{command}\n')
            (tmp_path / "c++").chmod(0o755)

        def builds(self):
            return (tmp_path / "runs").read_text().count("\n") if (tmp_path / "runs").exists() else 0

        def variables(self, **more):
            own = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "CXX": str(tmp_path / "c++"), "SAFEOPS_NATIVE": ""}
            return {**own, **more}

        def start(self, ranks=1, setup="", **more):
            done = run_script(tmp_path, RANKS, ranks, setup, **self.variables(**more))
            return output_of(done).splitlines(), [line for line in done.stderr.splitlines() if "safeops:" in line]

        def fill_cache(self):
            self.folder.mkdir(parents=True)
            return self.folder / shutil.copy(self.built, self.folder)

    made = Machine()
    made.compile_with(f'cp "{made.built}" "$out"')
    return made


def test_eight_ranks_build_once_and_say_so_in_one_line(machine):
    assert "there is no accelerator" in machine.start()[0][0]
    assert machine.builds() == 0
    used, (said,) = machine.start(8, WITH_GPU)
    assert (used, machine.builds()) == (["native"] * 8, 1)
    assert "building the native checks" in said
    assert machine.start() == (["native"], [])


def test_a_damaged_library_is_built_again(machine):
    library = machine.fill_cache()
    library.write_bytes(library.read_bytes()[:4096])  # loading this would end in SIGBUS
    assert (machine.start()[0], machine.builds()) == (["native"], 1)


@pytest.mark.parametrize("open_to_all", ["library", "folder"])
def test_a_cache_that_others_can_write_to_is_not_loaded(machine, open_to_all):
    library = machine.fill_cache()
    (library if open_to_all == "library" else library.parent).chmod(0o777)
    (used,), (said,) = machine.start()
    assert "other users can write to" in used and used in said


def test_a_failed_build_is_said_once_and_is_not_repeated_unless_asked_for(machine):
    machine.compile_with("echo 'gate.h:1: error: no such member' >&2; exit 1")
    used, said = machine.start(2, WITH_GPU)
    assert all("does not compile against torch" in line and "no such member" in line for line in used)
    assert (len(used), len([line for line in said if "portable checks" in line]), machine.builds()) == (2, 2, 1)
    asked = run_python("-m", "safeops", "build", **machine.variables(SAFEOPS_MODE="off"))
    assert (asked.returncode, machine.builds()) == (1, 2) and "no such member" in asked.stderr


def test_a_library_that_crashes_takes_only_its_test_with_it(machine):
    crash = "#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }"
    machine.compile_with(f"echo '{crash}' | cc -shared -fPIC -x c - -o \"$out\"")
    assert machine.start(1, WITH_GPU)[0] == ["the built gate failed its test (exit status -6)"]
    assert list(machine.folder.glob("*.so")) == []


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("del os.environ['CXX']; os.environ['PATH'] = ''", "no C++ compiler is installed"),
        ("activation.interpreter.LAYOUT = None", "the native checks need CPython 3.10 to 3.14"),
        ("os.environ['XDG_CACHE_HOME'] = '/dev/null'", "its cache cannot be used"),
    ],
)
def test_a_machine_that_cannot_build_says_why_and_checks_all_the_same(machine, setup, reason):
    (used,), (said,) = machine.start(1, f"{WITH_GPU}; {setup}")
    assert used.startswith(reason) and f"portable checks, because {reason}" in said


def test_on_fails_loudly_but_never_breaks_the_import_of_torch(machine):
    code = "import safeops.auto, torch; print('imported'); torch.zeros(3).put(torch.tensor([0]), torch.ones(1))"
    done = run_python("-c", code, **machine.variables(SAFEOPS_NATIVE="on", CXX="absent++"))
    assert (done.returncode, done.stdout) == (1, "imported\n")
    assert "ConfigError: native (SAFEOPS_NATIVE) is on, but CXX names 'absent++'" in done.stderr


def test_an_import_starts_no_cuda_and_no_thread_and_a_forked_child_checks(tmp_path):
    source = """
        import os, torch
        threads = os.listdir("/proc/self/task")
        import safeops.auto
        torch.zeros(3)[torch.tensor([1])] = 1
        loaded = open("/proc/self/maps").read()
        print("/gate-" in loaded, "libcuda.so" in loaded, torch.cuda.is_initialized())
        print(os.listdir("/proc/self/task") == threads, flush=True)
        if not os.fork():
            torch.zeros(3)[torch.tensor([5])] = 1
        os.wait()
    """
    done = run_script(tmp_path, source, cold=True)
    assert output_of(done).split() == ["True", "False", "False", "True"]
    assert "BadIndexError: index_put: index 5" in done.stderr


def test_doctor_says_which_checks_are_in_use_and_warns_of_a_failure(machine):
    def finding(**variables):
        findings = json.loads(run_python("-m", "safeops", "doctor", "--json", **variables).stdout)["findings"]
        return next((each["level"], each["found"]) for each in findings if each["check"] == "checks")

    assert finding() == ("info", "torch gets the native checks, since they are built")
    level, found = finding(**machine.variables(SAFEOPS_NATIVE="on", CXX="absent++"))
    assert level == "warning" and "portable checks, because CXX names 'absent++'" in found


def test_list_says_which_checks_are_in_use_and_why():
    for setting, said in [("auto", "native, since they are built"), ("off", "portable, because SAFEOPS_NATIVE is off")]:
        assert f"torch's checks: {said}\n" in output_of(run_python("-m", "safeops", "list", SAFEOPS_NATIVE=setting))
