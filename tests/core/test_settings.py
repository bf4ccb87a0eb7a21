import os

import numpy as np
import pytest

import safeops
from safeops._core import settings
from safeops._core.runtime.state import state


def test_case_and_spaces_are_forgiven_and_empty_means_unset(monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", " Defer ")
    monkeypatch.setenv("SAFEOPS_DEVICES", "GPU, Ascend ,mlu,cuda:1")
    monkeypatch.setenv("SAFEOPS_FALLBACK", "Index_Put, nms,aten::cumsum_.out,")
    monkeypatch.setenv("SAFEOPS_SCHEDULE", "  ")
    monkeypatch.setenv("SAFEOPS_NATIVE", " True")
    assert settings.from_environment() == settings.Settings(
        native="on",
        mode="defer",
        devices=frozenset({"cuda", "npu", "mlu"}),
        fallback=frozenset({"index_put", "nms", "aten::cumsum"}),
    )


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("SAFEOPS_MODE", "rase", "Did you mean 'raise'"),
        ("SAFEOPS_FALLBACK", "nms,indexput", "Did you mean 'index_put'"),
        ("SAFEOPS_FALLBACK", "cumsum", "aten::NAME"),
        ("SAFEOPS_FALLBACK", "schedule", "hold"),
        ("SAFEOPS_DISABLE", "ascend-indexput", "Did you mean 'ascend-index-put'"),
        ("SAFEOPS_SCHEDULE", "hld", "Did you mean 'hold'"),
        ("SAFEOPS_MAX_SKIPS", "-1", "whole number"),
        ("SAFEOPS_MAX_SKIPPED", "5", "share from 0 to 1"),
        ("SAFEOPS_MAX_SKIPPED", "nan", "share from 0 to 1"),
        ("SAFEOPS_MAX_SKIPPED", "half", "share from 0 to 1"),
    ],
)
def test_an_unknown_value_names_its_variable_and_the_way_out(monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    with pytest.raises(safeops.ConfigError, match=f"{variable}.*{said}"):
        safeops.enable()


def refuses_a_bad_label():
    try:
        safeops.safe_loss(lambda labels: 0.0, labels="labels", num_classes=3)(np.array([7]))
    except safeops.BadIndexError:
        return True
    return False


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        *[(value, "") for value in ("all", " ALL ", "*", '"all"', "all,cuda", '""')],
        *[(value, "cpu") for value in ('"cpu"', "'CPU'", "[cpu]", "\u201ccpu\u201d", "cpu;")],
        *[(value, "cuda cpu") for value in ("cuda;cpu", "['cuda:0', 'cpu']", "gpu:0,1,cpu", "cuda\uff0ccpu")],
    ],
)
def test_devices_that_are_clear_are_guarded_without_a_word(monkeypatch, capsys, value, meant):
    monkeypatch.setenv("SAFEOPS_DEVICES", value)
    assert settings.from_environment().devices == set(meant.split())
    assert refuses_a_bad_label()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "value", ["0,1", "cuda,0", "auto", "none", "-cpu", "cuda|cpu", "cuda*", ":x", "all,xla", "\x1b"]
)
def test_devices_that_are_not_clear_are_refused(monkeypatch, value):
    with pytest.raises(safeops.ConfigError, match=r"^devices: "):
        safeops.enable(devices=value.split(","))
    monkeypatch.setenv("SAFEOPS_DEVICES", value)
    with pytest.raises(safeops.ConfigError, match=r"^SAFEOPS_DEVICES: "):
        safeops.enable()


def test_a_name_that_no_known_device_has_is_said_once(monkeypatch, capsys):
    monkeypatch.setenv("SAFEOPS_DEVICES", "cpus,mlu")
    safeops.enable()
    with safeops.guard(max_skips=1):
        assert not refuses_a_bad_label()
    (said,) = capsys.readouterr().err.splitlines()
    assert "(SAFEOPS_DEVICES) names 'cpus'" in said and said.endswith("Did you mean 'cpu'?")


def test_all_in_a_scope_widens_what_the_process_guards():
    safeops.enable(devices="cuda")
    with safeops.guard(devices="all"):
        assert refuses_a_bad_label()
    assert not refuses_a_bad_label()


def test_quotes_that_no_shell_took_off_are_forgiven(monkeypatch, tmp_path):
    monkeypatch.setenv("SAFEOPS_MODE", '"defer"')
    monkeypatch.setenv("SAFEOPS_REPORT", f"'{tmp_path / 'my log'}' ")
    monkeypatch.setenv("SAFEOPS_DUMP", '""')
    found = settings.from_environment()
    assert (found.mode, found.report, found.dump) == ("defer", str(tmp_path / "my log"), None)
    monkeypatch.setenv("SAFEOPS_MODE", '"off"')
    assert settings.switched_off()


def test_an_unknown_variable_warns_with_the_nearest_match(monkeypatch):
    monkeypatch.setenv("SAFEOPS_FALBACK", "nms")
    with pytest.warns(safeops.SafeOpsWarning, match="SAFEOPS_FALBACK.*'SAFEOPS_FALLBACK'"):
        safeops.enable()


def test_an_unknown_keyword_names_the_nearest_match():
    with pytest.raises(safeops.ConfigError, match=r"'device'.*Did you mean 'devices'"):
        safeops.enable(device="cuda")


def test_arguments_beat_variables_and_scopes_inherit_the_rest(monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "defer")
    monkeypatch.setenv("SAFEOPS_MAX_SKIPS", "3")
    safeops.enable(mode="raise", devices=["npu"])
    with safeops.guard(max_skips=5), safeops.guard(schedule="hold"):
        inner = state.current().policy.settings
    assert (inner.mode, inner.devices, inner.max_skips, inner.schedule) == ("raise", {"npu"}, 5, "hold")
    assert state.current().policy.settings.max_skips == 3


def test_off_overrides_arguments_and_broken_variables(monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "OFF")
    monkeypatch.setenv("SAFEOPS_FALLBACK", "nonsense")
    monkeypatch.setenv("SAFEOPS_PATCHES", "no/such/folder")
    safeops.enable(mode="defer")
    assert state.current().policy.mode.name == "off"
    assert safeops.guard(mode="defer")(len) is len
    assert safeops.safe_loss(len) is len


def test_paths_are_split_as_in_path_and_made_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFEOPS_PATCHES", os.pathsep.join(["My Patches", "", "b.toml"]))
    assert settings.from_environment().patches == (str(tmp_path / "My Patches"), str(tmp_path / "b.toml"))


def test_a_failed_enable_leaves_the_earlier_settings_in_force():
    safeops.enable(mode="defer")
    with pytest.raises(safeops.ConfigError):
        safeops.enable(disable="nonsense")
    assert state.current().policy.mode.name == "defer"
