"""CANN, its driver and the frameworks, from version files laid out as Ascend's installers do."""

import os
import random

import pytest

from safeops._doctor.installation import ascend, ascend_files
from safeops._doctor.installation.versions import ascend_release, same_release, tables
from tests.doctor import stand_ins
from tests.doctor.stand_ins import problems

INSTALL_INFO = "aarch64-linux/ascend_toolkit_install.info"


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "Ascend" / "ascend-toolkit" / "latest"
    home.mkdir(parents=True)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    monkeypatch.setattr(ascend_files, "INSTALL_INFO", tmp_path / "ascend_install.info")
    monkeypatch.setattr(ascend_files, "DEFAULT_ROOT", tmp_path / "default")
    return home


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())


def check(home, **versions):
    names = {name.replace("_", "-"): version for name, version in versions.items()}
    return list(ascend.check({name: stand_ins.wheel(home, name, version) for name, version in names.items()}))


def test_ascends_spellings_sort_in_release_order():
    order = ["6.3.RC3.1", "7.0.RC1", "7.0.0", "8.0.T13", "8.0.RC1", "8.0.rc3", "8.0.0", "8.0.1"]
    order += ["8.1.RC1.alpha001", "9.1.0-beta.1", "24.1.rc2.2", "24.1.0"]
    assert sorted(set(order), key=ascend_release) == order
    assert same_release("8.2", "8.2.RC1") and not same_release("8.0.0", "8.0.RC1")
    assert not same_release("latest", "latest")


def test_every_version_in_the_tables_parses():
    keys = [key for name in ("torch_npu", "mindspore", "ascend_driver") for key in tables()[name]]
    assert all(map(ascend_release, [*keys, *tables()["ascend_driver"].values()]))


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        (INSTALL_INFO, "package_name=Ascend-cann-toolkit\nversion=8.1.RC1.alpha001\n", "8.1.RC1.alpha001"),
        (INSTALL_INFO, '\ufeff Version = "8.0.RC2" \r\n', "8.0.RC2"),
        ("version.cfg", "# version: 1.0\nruntime_running_version=[7.6.0.1.220:8.0.0]\n", "8.0.0"),
        ("compiler/version.info", "Version=7.5.0.1.129\nversion_dir=8.0.RC3\n", "8.0.RC3"),
        ("compiler/version.info", "Version=7.3.0.1.231\n", "8.0.RC2"),
        ("compiler/version.info", "Version=8.2.0.0.201\n", "8.2"),
        ("compiler/version.info", "Version=8.5.0\n", "8.5.0"),
    ],
)
def test_the_release_is_read_from_any_of_canns_files(home, name, text, version):
    write(home / "version.cfg", "")
    write(home / name, text)
    assert ascend_files.toolkit(home).version == version


def test_a_toolkit_alone_lists_what_would_fit_it(home):
    write(home / INSTALL_INFO, "version=8.0.RC2\n")
    findings = check(home)
    assert problems(findings) == []
    assert "torch_npu 2.3.1, 2.2.0.post2" in findings[0].found
    assert "mindspore 2.3.1, 2.3.0; driver 24.1.RC2" in findings[0].found


@pytest.mark.parametrize(
    ("cann", "versions", "problem"),
    [
        ("6.3.RC1", {"torch_npu": "1.11.0", "torch": "1.11.0+cpu"}, None),
        ("8.0.RC1.alpha002", {"mindspore": "2.3.0"}, None),
        ("8.3.RC2", {"mindspore": "2.10.0"}, None),
        ("8.3.RC2", {"torch_npu": "2.8.0"}, None),  # unknown, and so not bad
        ("12.0.0", {"torch_npu": "2.8.0"}, None),
        ("8.0.0", {"mindspore": "7.7.7"}, None),
        ("7.0.0", {"mindspore": "2.3.0"}, "Install CANN 8.0.RC1 or 8.0.RC2, or mindspore 2.2.10."),
        ("8.0.0", {"torch_npu": "2.1.0.post4"}, "Install CANN 8.0.RC1, or torch_npu 2.4.0.post2 or"),
        ("7.0.1", {"torch_npu": "2.6.0+git1234"}, "Install CANN 8.2.RC1."),
    ],
)
def test_a_framework_is_compared_with_cann_without_a_driver(home, cann, versions, problem):
    write(home / INSTALL_INFO, f"version={cann}\n")
    found = problems(check(home, **versions))
    assert len(found) == (problem is not None)
    assert all(text.startswith("warning") and problem in text for text in found)


def test_torch_npu_needs_its_own_torch(home, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    (problem,) = problems(check(home, torch_npu="2.1.0.post8", torch="2.3.1"))
    assert problem.startswith("error") and problem.endswith("pip install torch==2.1.0")


@pytest.mark.parametrize(
    ("driver", "fits"),
    [
        ("Version=24.1.rc2.2\nInnerversion=V100R001C18SPC001B233\n", True),
        ("Version=23.0.3\nInnerversion=V100R001C15SPC005B220\n", True),
        ("Version=24.1.rc3\nInnerversion=V100R001C19B124\ncompatible_version=[V100R001C18],[V100R001C19]", True),
        ("Version=22.0.4\nInnerversion=V100R001C84SPC002B220\ncompatible_version=[V100R001C83]", False),
        ("Version=23.0.rc2\n", False),
        ("Version=25.2.0\n", True),
    ],
)
def test_the_driver_is_compared_with_cann(home, tmp_path, driver, fits):
    generations = "innerversion=V100R001C18SPC001B254\ncompatible_version=[V100R001C15],[V100R001C18]"
    write(home / INSTALL_INFO, f"version=8.0.RC2\n{generations}\n")
    write(tmp_path / "ascend_install.info", f"Driver_Install_Path_Param={tmp_path / 'elsewhere'}\n")
    write(tmp_path / "elsewhere" / "driver" / "version.info", driver)
    verdict = check(home)[-1]
    assert verdict.level == ("info" if fits else "warning")
    assert "fits CANN 8.0.RC2" in verdict.found if fits else verdict.expected == "driver 24.1.RC2"


def test_a_driver_beside_the_toolkit_is_found(home):
    write(home.parents[1] / "driver" / "version.info", "Version=24.1.0\n")
    assert ascend_files.driver(home).version == "24.1.0"


def test_a_home_that_is_wrong_or_unset_says_to_source_set_env(home, tmp_path, monkeypatch):
    (empty,) = problems(check(home))
    home.rmdir()
    (absent,) = problems(check(home))
    monkeypatch.delenv("ASCEND_HOME_PATH")
    write(tmp_path / "default" / "cann" / INSTALL_INFO, "version=8.5.0\n")
    (unset,) = problems(check(home))
    assert [text.partition(":")[0] for text in (empty, absent, unset)] == ["warning", "error", "warning"]
    assert all("set_env.sh" in text for text in (empty, absent, unset))


def test_a_version_file_is_read_up_to_the_limit_and_no_further(home):
    write(home / INSTALL_INFO, "version=8.0.0\n".ljust(ascend_files.MAX_BYTES))
    assert problems(check(home)) == []
    os.truncate(home / INSTALL_INFO, 1 << 34)
    (problem,) = problems(check(home))
    assert "is larger than 1 MiB" in problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_a_version_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "version.info").write_bytes("Version=24.1.rc2\r\n# 驱动\r\n".encode(encoding))
    assert ascend_files.read_pairs(tmp_path / "version.info") == {"version": "24.1.rc2"}


def test_a_fifo_in_place_of_a_version_file_does_not_block(home):
    os.mkfifo(home / "version.cfg")
    (problem,) = problems(check(home))
    assert "version.cfg is not a regular file" in problem


def test_mutated_version_files_never_raise(home, tmp_path):
    originals = {
        home / INSTALL_INFO: b"version=8.0.RC2\ninnerversion=V100R001C18B1\ncompatible_version=[V100R001C15]",
        home / "version.cfg": b"runtime_running_version=[7.6.0.1.220:8.0.0]",
        home / "compiler" / "version.info": b"Version=7.3.0.1.231\nversion_dir=8.0.RC2",
        home.parents[1] / "driver" / "version.info": b"Version=24.1.rc2\nInnerversion=V100R001C18B2",
        tmp_path / "ascend_install.info": b"Driver_Install_Path_Param=" + bytes(tmp_path / "driver-root"),
    }
    installed = {"mindspore": stand_ins.wheel(home, "mindspore", "2.3.0")}
    generator, levels = random.Random(0), set()
    for _ in range(300):
        for file, original in originals.items():
            at = generator.randrange(len(original))
            patch = generator.choice([b"9" * 5000, b"\0", b"=", b"\n", "\u0663".encode(), generator.randbytes(2)])
            write(file, original[:at] + patch + original[at + generator.choice([0, 1, 99]) :])
        levels |= {finding.level for finding in ascend.check(installed)}
    assert levels == {"info", "warning"}
