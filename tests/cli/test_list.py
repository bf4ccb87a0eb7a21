import re

from tests.process import output_of, run_python


def listing(*flags, **variables):
    text = output_of(run_python("-m", "safeops", "list", *flags, **variables))
    return text, {name: rest for name, *rest in re.findall(r"^(\S+) +(active|skipped) +(.*)$", text, re.MULTILINE)}


def test_each_op_and_patch_is_active_or_skipped_with_the_reason(tmp_path):
    (tmp_path / "old.toml").write_text(
        'summary = "x"\nframework = "torch"\nops = ["nms"]\ndevices = ["cuda"]\nremedy = "cpu"\nrequires = ["torch<1"]'
    )
    (tmp_path / "mine.py").write_text(
        "import safeops\n"
        "def lookup(table, ids): pass\n"
        "def unwanted(share): pass\n"
        "safeops.checked(ids=safeops.checks.index('table'))(lookup)\n"
        "safeops.checked(share=safeops.checks.within(0, 1))(unwanted)\n"
    )
    settings = {"SAFEOPS_DISABLE": "take,unwanted", "SAFEOPS_FALLBACK": "aten::cumsum", "SAFEOPS_PATCHES": "."}
    text, rows = listing("--import", "mine", cwd=tmp_path, **settings)
    assert rows["lookup"] == ["active", "ids: index into table"]
    assert rows["unwanted"] == ["skipped", "turned off by SAFEOPS_DISABLE"]
    assert rows["torchaudio-rnnt"] == ["active", "checks rnnt_loss"]
    assert rows["flash-attn"][1].endswith("which is not installed")
    assert "host NMS: C kernel" in text
    assert rows["index_put"] == ["active", "torch; rewrite on npu"]
    assert rows["nms"] == ["active", "torch"]
    assert rows["aten::cumsum"] == ["active", "torch; cpu (SAFEOPS_FALLBACK)"]
    assert rows["take"] == ["skipped", "turned off by SAFEOPS_DISABLE"]
    assert rows["ascend-index-put"] == ["active", "rewrite for index_put on npu (chips Ascend*; ai-cpu)"]
    assert rows["old"][1].startswith("requires torch<1, found 2.")


def test_off_skips_everything():
    _, rows = listing(SAFEOPS_MODE="off")
    assert {tuple(row) for row in rows.values()} == {("skipped", "SAFEOPS_MODE is off")}


def test_a_framework_that_crashes_on_import_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    text, rows = listing(cwd=tmp_path)
    assert "torch: cannot be imported (the process was killed by SIGABRT)" in text
    assert rows["index_put"][0] == "skipped"
