import os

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
    ],
)
def test_an_unknown_value_names_its_variable_and_the_way_out(monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    with pytest.raises(safeops.ConfigError, match=f"{variable}.*{said}"):
        safeops.enable()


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
