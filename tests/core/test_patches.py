import dataclasses
import random
from importlib import metadata

import pytest

import safeops
from safeops._core.policy import patches
from safeops._core.policy.policy import Policy
from safeops._core.settings import Settings, parse_options
from tests.process import ROOT

SAMPLE = ROOT / "tests" / "samples" / "patch-1.toml"
KEYS = {"summary": '"x"', "framework": '"torch"', "ops": '["gather"]', "devices": '["cuda"]', "remedy": '"cpu"'}


def write(folder, name="mine.toml", **changes):
    path = folder / name
    path.write_text("".join(f"{key} = {value}\n" for key, value in {**KEYS, **changes}.items() if value is not None))
    return path


def remedy(op, device, framework="torch", **options):
    found = Policy(Settings(**parse_options(options))).remedy(framework, [op], device)
    return found and found.kind


def test_the_stored_sample_of_format_1_opens_whole():
    patch = patches.read(SAMPLE)
    assert dataclasses.astuple(patch) == (
        "patch-1",
        SAMPLE,
        "Every key of format 1",
        "torch",
        ("nms", "aten::cumsum"),
        ("cuda", "npu"),
        "cpu",
        ("numpy>=1", "python_version >= '3'"),
        ("error code:507018",),
        ("https://example.org/report",),
        (),
        None,
    )
    assert patch.unmet is None


def test_each_built_in_patch_has_sources_and_a_row_in_the_readme():
    readme = (ROOT / "patches" / "README.md").read_text()
    built_in = [patches.read(patch.path) for patch in patches.load()]
    assert "ascend-index-put" in [patch.name for patch in built_in]
    assert [patch.name for patch in built_in if not patch.sources or patch.path.name not in readme] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / SAMPLE.name
    path.write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert patches.read(path) == dataclasses.replace(patches.read(SAMPLE), path=path)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"remedy": '"host"'}, "'remedy'.*Allowed: rewrite, cpu, hold"),
        ({"remedy": '"rewrite"'}, "'remedy'.*gather has no rewrite. Allowed: cpu"),
        ({"ops": '["gathr"]'}, "'ops'.*Did you mean 'gather'"),
        ({"ops": '"gather"'}, "'ops'.*Allowed: a list"),
        ({"ops": "[]"}, "'ops': missing or empty"),
        ({"ops": '["aten::cumsum"]', "framework": '"paddle"'}, "'ops'.*is a torch op"),
        ({"framework": '"pytorch"'}, "'framework'.*Did you mean 'torch'"),
        ({"devices": None}, "'devices': missing"),
        ({"device": '["cuda"]'}, "unknown key 'device'. Did you mean 'devices'"),
        ({"requires": '["torch >> 2"]'}, "'requires'.*PEP 508"),
        ({"chips": '"Ascend*"'}, "'chips'.*Allowed: a list of patterns"),
        ({"chips": '["A*"]', "ops": '["schedule"]', "remedy": '"hold"'}, "'chips'.*hold takes no chips"),
        ({"when": '"ai-cpu"'}, "'when'.*gather on cuda.*Allowed: .ai-cpu., for torch's index_put on npu"),
        ({"when": '"jit"', "ops": '["index_put"]', "devices": '["npu"]'}, "'when': got 'jit'"),
        ({"format": "3"}, "'format'.*newer safeops"),
        ({"format": '"1"'}, "'format': got '1'. Allowed: the number 1"),
        ({"format": "true"}, "'format'"),
        ({"summary": "oops"}, "not valid TOML.*line 1"),
        ({"summary": "[" * 20_000}, "not valid TOML"),
        ({"summary": repr("x" * patches.MAX_BYTES)}, "at most 64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_itself_the_key_and_what_is_allowed(tmp_path, changes, said):
    with pytest.raises(safeops.ConfigError, match=f"mine.toml.*{said}"):
        safeops.enable(patches=write(tmp_path, **changes))


def test_a_patch_for_no_known_device_opens_and_is_said_to_match_nothing(tmp_path, capsys):
    safeops.enable(patches=write(tmp_path, devices='["cdua"]'))
    said = capsys.readouterr().err
    assert "the patch mine names 'cdua'" in said and "Did you mean 'cuda'?" in said


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(safeops.ConfigError, match="typo: no such patch file"):
        safeops.enable(patches=tmp_path / "typo")


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_name("patch-2.toml")], ids=["format 1", "format 2"])
def test_damaged_files_give_only_config_errors(tmp_path, sample):
    generator, original, path = random.Random(0), sample.read_bytes(), tmp_path / "damaged.toml"
    refused = 0
    for _ in range(400):
        data = bytearray(original)
        start = generator.randrange(len(data))
        data[start : start + generator.randrange(4)] = generator.choices(b"\"'[]=,.;<~\n\\\x00\xff 1a", k=2)
        path.write_bytes(data)
        try:
            assert isinstance(patches.read(path).unmet, (str, type(None)))
        except safeops.ConfigError:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("requirement", "unmet"),
    [
        ("numpy", None),
        ("numpy<1", f"requires numpy<1, found {metadata.version('numpy')}"),
        ("no-such-thing>1", "requires no-such-thing>1, which is not installed"),
        ("sys_platform == 'plan9'", 'requires sys_platform == "plan9", which is false here'),
        ("numpy; sys_platform == 'plan9'", 'requires sys_platform == "plan9", which is false here'),
        ("vendor_kit>=2.0,<3", None),
    ],
)
def test_a_patch_applies_only_where_its_requirements_hold(tmp_path, monkeypatch, requirement, unmet):
    (tmp_path / "vendor_kit-2.1rc1.dist-info").mkdir()
    (tmp_path / "vendor_kit-2.1rc1.dist-info" / "METADATA").write_text("Name: vendor-kit\nVersion: 2.1rc1\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = write(tmp_path, requires=f'["{requirement}"]')
    assert patches.read(path).unmet == unmet
    assert remedy("gather", "cuda", patches=path) == (None if unmet else "cpu")


def test_a_patch_reaches_only_its_framework_op_and_device():
    assert remedy("index_put", "npu") == "rewrite"
    assert {remedy("index_put", "cuda"), remedy("gather", "npu"), remedy("index_put", "npu", "mindspore")} == {None}


@pytest.mark.parametrize(
    ("found", "applies"),
    [(["NVIDIA H200"], True), (["Tesla T4"], False), (["Tesla T4", "nvidia h100"], True), ([], True)],
)
def test_a_patch_with_chips_reaches_those_and_any_that_is_unknown(tmp_path, found, applies):
    policy = Policy(Settings(**parse_options({"patches": write(tmp_path, chips='["NVIDIA H?00"]')})))
    assert (policy.remedy("torch", ["gather"], "cuda", lambda: found) is not None) == applies


def test_settings_beat_patches_and_a_users_patch_beats_a_built_in_one(tmp_path):
    write(tmp_path, ops='["index_put"]', devices='["ascend"]')
    (tmp_path / "._mine.toml").write_bytes(b"\x00\x05\x16\x07")
    assert remedy("index_put", "npu", patches=tmp_path) == "cpu"
    assert remedy("index_put", "npu", patches=tmp_path, disable="mine") == "rewrite"
    assert remedy("index_put", "npu", fallback="index_put") == "cpu"
    for options in ({"disable": "index_put"}, {"disable": "Ascend-Index-Put"}, {"devices": "cuda"}):
        assert remedy("index_put", "npu", **options) is None
