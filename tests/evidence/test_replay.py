"""`safeops replay`: it re-runs the rule with NumPy alone, and refuses whatever is not a sound dump."""

import json
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from safeops._core.checks.messages import Layer, Site
from safeops._core.checks.rules import Rule
from safeops._core.evidence import dump_reader
from safeops._core.runtime.location import Line, Location
from tests.evidence.kit import SAMPLES, archived, edited, members_of, npy, opened, refuse, replay
from tests.process import run_python

SAMPLE = SAMPLES / "dump-format-1.npz"
ERROR = "safeops.BadIndexError: cross_entropy: label 80 at target[2] is outside [0, 3)"


@pytest.fixture
def replayed(tmp_path):
    def run(content):
        (tmp_path / "file").write_bytes(content)
        return replay(tmp_path / "file")

    return run


def test_the_stored_sample_is_read_whole():
    dump = dump_reader.read(str(SAMPLE))
    location = Location(Line("train.py", 11), Line("torch/nn/functional.py", 3561))
    assert dump.site == Site("cross_entropy", "npu:0", location, Layer("criterion", "CrossEntropyLoss"))
    assert dump.rule == Rule("label", "target", 0, 3, (-100,))
    assert (dump.host, dump.rank, dump.step, dump.time[:2], dump.time[-1]) == ("node-1", 3, 1200, "20", "Z")
    assert (dump.shape, dump.offenders, dump.start, dump.values.tolist()) == ((4,), 1, None, [0, -100, 80, 2])
    scores, labels = dump.inputs
    assert scores[:3] == ("args[0]", "float32 on npu:0", (4, 3))
    np.testing.assert_array_equal(scores.array, np.arange(12, dtype=np.float32).reshape(4, 3))
    assert labels[:3] == ("args[1]", "int64 on npu:0", (4,)) and labels.array is dump.values
    assert replay(SAMPLE)[1].endswith(f"safeops.BadIndexError: {opened(SAMPLE)[0]['message']}\n")


def test_the_stored_excerpt_is_read_whole():
    path = SAMPLES / "dump-format-1-excerpt.npz"
    dump = dump_reader.read(str(path))
    assert dump.site == Site("safe_loss", "npu:0", Location(Line("train.py", 33)))
    assert dump.rule == Rule("loss_input", "logits", -np.inf, np.inf)
    assert (dump.shape, dump.offenders, dump.start) == ((5, 2**22), 2, 2**22 + 7)
    assert dump.values.shape == (1,) and np.isnan(dump.values[0])
    assert dump.inputs == [("logits", "float32 on npu:0", (5, 2**22), None), ("scale", "0.5", None, None)]
    assert replay(path)[1].endswith(f"safeops.BadValueError: {opened(path)[0]['message']}\n")


def test_todays_dumps_keep_the_samples_fields(folder):
    refuse(np.array([3]), dump=folder)
    old, new = opened(SAMPLE)[0], opened(folder / "dump-01.npz")[0]
    assert new["format"] == old["format"] and set(new) >= set(old)
    assert set(new["rule"]) >= set(old["rule"]) and set(new["inputs"][0]) >= set(old["inputs"][0])


def test_it_shows_the_inputs_and_the_error_with_no_framework_importable():
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['torch', 'torchvision', 'mindspore', 'paddle']));"
        "runpy.run_module('safeops', run_name='__main__')"
    )
    process = run_python("-c", script, "replay", SAMPLE)
    assert (process.returncode, process.stderr) == (1, "")
    assert "on rank 3 at step 1200" in process.stdout
    assert "int64 on npu:0, shape [4]: [0, -100, 80, 2]" in process.stdout
    assert ERROR in process.stdout


def test_the_error_comes_from_the_stored_values_and_rule(replayed):
    status, output, _ = replayed(edited(np.array([5, 0, 0, 6])))
    assert status == 1 and "label 5 at target[0]" in output and "2 of 4 labels" in output
    for cured in (edited(np.array([0, 1, 2, -100])), edited(rule={"high": 81})):
        status, output, _ = replayed(cured)
        assert status == 0 and "Not reproduced" in output


def test_values_from_a_big_endian_machine_and_fields_from_a_later_release_are_read(replayed):
    status, output, _ = replayed(edited(np.array([0, -100, 80, 2], ">i8"), novelty=[1], rule={"novelty": 2}))
    assert status == 1 and ERROR in output


def test_no_control_character_from_a_file_is_printed(replayed, tmp_path):
    text = "a\x1b[2J\x9b\r\n\x07\u202e\ud800z"
    fields = dict.fromkeys(["op", "device", "host", "time", "message"], text)
    line, entry = {"file": text, "line": 1}, {"name": text, "text": text}
    layer = {"path": text, "type": text}
    shown = replayed(edited(rule={"argument": text}, where=line, library=line, layer=layer, inputs=[entry], **fields))
    refused, missing = replayed(edited(rule={"kind": text})), replay(tmp_path / "a\x1b[2J\x9bz")
    assert (shown[0], refused[0], missing[0]) == (1, 2, 2)
    assert all(line.isprintable() for line in (shown[1] + refused[2] + missing[2]).split("\n"))
    assert shown[1].count("\n") == 10


def header(text, version=b"\1\0"):
    return b"\x93NUMPY" + version + struct.pack("<H", len(text)) + text.encode() + bytes(32)


def typed(descr="'<i8'", shape="(4,)"):
    return edited(header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"))


def with_manifest(text):
    return archived({**members_of(SAMPLE), "manifest.json": text})


def with_directory_entry(offset, content):
    whole = bytearray(SAMPLE.read_bytes())
    start = whole.index(b"PK\1\2") + offset
    whole[start : start + len(content)] = content
    return bytes(whole)


REFUSED = {
    "empty": (lambda: b"", "is empty"),
    "text": (lambda: b"hello\n" * 100, "is not a safeops dump"),
    "a pickle": (lambda: pickle.dumps({"format": 1}), "is not a safeops dump"),
    "another npz": (lambda: archived({"values.npy": npy(np.ones(3))}), "is not a safeops dump"),
    "a later format": (lambda: edited(format=2), "upgrade safeops"),
    "a later rule": (lambda: edited(rule={"kind": "novel"}), "upgrade safeops"),
    "compressed": (lambda: archived(members_of(SAMPLE), zipfile.ZIP_DEFLATED), "is compressed"),
    "encrypted": (lambda: with_directory_entry(8, b"\1"), "or encrypted"),
    "a flipped bit": (lambda: SAMPLE.read_bytes().replace(b'"step": 12', b'"step": 13'), "corrupt"),
    "a member that claims 4 GB": (lambda: with_directory_entry(24, b"\0\0\0\xf0"), "larger than a dump"),
    "a directory far past the end": (lambda: SAMPLE.read_bytes()[:-6] + b"\xff" * 4 + bytes(2), "is damaged"),
    "a directory too long": (lambda: SAMPLE.read_bytes()[:-10] + struct.pack("<IIH", 9999, 0, 0), "is damaged"),
    "thousands of members": (lambda: archived({"manifest.json": "", **{f"{n}": "" for n in range(2000)}}), "too many"),
    "a directory of megabytes": (lambda: archived({f"{n}" * 9000: "" for n in range(99)}), "too many"),
    "a lone array that claims a petabyte": (lambda: header(f"{{'shape': ({2**47},)}}"), "is not a safeops dump"),
    "a huge manifest": (lambda: with_manifest(" " * 2**20 + "{}"), "manifest is too large"),
    "deep nesting": (lambda: with_manifest("[" * 10**5), "not JSON"),
    "a million digits": (lambda: with_manifest('{"format": %s}' % ("9" * 10**6)), "no valid 'format'"),
    "pickled values": (lambda: edited(np.array([{}] * 4)), "not a plain array"),
    "an array that claims a petabyte": (lambda: typed(shape=f"({2**47},)"), "not a plain array"),
    "a negative size": (lambda: typed(shape="(-1,)"), "not a plain array"),
    "records": (lambda: typed(descr="[('a', '<i8')]"), "not a plain array"),
    "an unclosed header": (lambda: edited(header("{'descr': (")), "not a plain array"),
    "no values": (lambda: archived({"manifest.json": json.dumps(opened(SAMPLE)[0])}), "values are missing"),
    "another shape": (lambda: edited(shape=[2, 2]), "stated shape"),
    "an excerpt past the end": (lambda: edited(start=1), "stated shape"),
    "a step between no offsets": (lambda: edited(np.array(-1), {"kind": "offset_step"}, shape=[]), "stated shape"),
    "a limit beyond int64": (lambda: edited(rule={"high": 2**70}), "no valid 'high'"),
    "endless ignored labels": (lambda: edited(rule={"ignore": [0] * 257}), "no valid 'ignore'"),
    "endless inputs": (lambda: edited(inputs=[{"name": "", "text": ""}] * 257), "more than 256 inputs"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_is_no_sound_dump_is_refused_in_one_line(replayed, name):
    content, reason = REFUSED[name]
    status, output, errors = replayed(content())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert reason in errors


def test_a_size_that_a_file_only_claims_is_never_allocated(replayed):
    bomb = archived({**members_of(SAMPLE), "values.npy": npy(np.zeros(2**21))}, zipfile.ZIP_DEFLATED)
    claims = [bomb, typed(shape=f"({2**27},)")]
    tracemalloc.start()
    try:
        assert [replayed(content)[0] for content in claims] == [2, 2]
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_arrays_that_a_later_release_adds_are_passed_over(replayed):
    status, output, _ = replayed(archived({**members_of(SAMPLE), "novelty.npy": npy(np.array(["text"]))}))
    assert status == 1 and ERROR in output


def test_a_dump_cut_anywhere_is_called_truncated(replayed):
    whole = SAMPLE.read_bytes()
    for length in [*range(1, 60), *range(60, len(whole), 37), len(whole) - 1]:
        status, _, errors = replayed(whole[:length])
        assert status == 2 and "is truncated" in errors, length


def test_an_oversized_file_is_refused_by_its_size_alone(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    status, _, errors = replay(tmp_path / "huge")
    assert status == 2 and "at most 64 MiB" in errors


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    reasons = {tmp_path: "is a folder", tmp_path / "absent": "cannot be read"}
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        reasons[tmp_path / "pipe"] = "is not a plain file"
    for path, reason in reasons.items():
        status, _, errors = replay(path)
        assert status == 2 and reason in errors
