"""Cause events, and read what they leave behind as another program would."""

import contextlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import safeops
from safeops._cli import main

SAMPLES = Path(__file__).parent.parent / "samples"

# For scripts: a loss over NumPy arrays needs no framework, so its process starts quickly.
PRELUDE = """
import numpy as np
import safeops.auto

@safeops.safe_loss(labels="labels", num_classes=3)
def loss(labels):
    return 0.0

def fault(label=7):
    try:
        loss(np.array([0, label]))
    except safeops.BadIndexError:
        pass

def suspect():
    safeops.ops.nms(np.array([[0, 0, 1, np.nan]]), np.ones(1), 0.5)
"""


def refuse(*args, **options):
    """The error of a loss over 3 classes that is called with labels and any other arguments."""
    loss = safeops.safe_loss(lambda labels, *others: 0.0, labels="labels", num_classes=3, **options)
    with pytest.raises(safeops.BadInputError) as caught:
        loss(*args)
    return caught.value


def suspect():
    safeops.ops.nms(np.array([[0, 0, 1, np.nan]]), np.ones(1), 0.5)


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def lines_of(report):
    return [strict_json(line) for line in Path(report).read_text(encoding="utf-8").splitlines()]


def opened(dump):
    """A dump's manifest, checked values and saved inputs by name, read with NumPy's own loader."""
    with np.load(dump, allow_pickle=False) as arrays:
        manifest = strict_json(arrays["manifest.json"])
        inputs = {entry["name"]: arrays[entry["array"]] for entry in manifest["inputs"] if entry["array"]}
        return manifest, arrays["values"], inputs


def replay(path):
    """The status, standard output and standard error of `safeops replay`."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(["replay", str(path)])
    return status, output.getvalue(), errors.getvalue()


def members_of(dump):
    with zipfile.ZipFile(dump) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def archived(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def edited(values=None, rule=(), **fields):
    """The stored sample, with other checked values (an array, or a member's bytes) or manifest fields."""
    members = members_of(SAMPLES / "dump-format-1.npz")
    manifest = {**json.loads(members["manifest.json"]), **fields}
    manifest["rule"].update(rule)
    members["manifest.json"] = json.dumps(manifest)
    if values is not None:
        members["values.npy"] = values if isinstance(values, bytes) else npy(values)
    return archived(members)
