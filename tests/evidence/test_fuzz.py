"""Mutated dumps are shown or refused, and nothing else. test_replay.py keeps what this has found."""

import collections
import json
import random
import unicodedata

import numpy as np
import pytest

from safeops._core.checks.rules import KINDS
from tests.evidence.kit import SAMPLES, archived, edited, members_of, replay

NUMBERS = [0, 1, -1, 3, 255, 2**31, 2**63 - 1, -(2**63), 2**64, 0.5, 1e308, "NaN", "Infinity", "-Infinity"]
ODD = [*NUMBERS, None, True, "", "\x1b[2J", "{value}", "values", [], [0], [2, 2], [[]], {}, {"file": 1}, float("nan")]
DTYPES = ["?", "u1", "i1", "<u8", ">i4", "<i8", "<f2", "<f4", ">f8"]
SHAPES = [(), (0,), (1,), (4,), (2, 2), (3, 0), (1,) * 32]


def scrambled(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        # Half of them near the end, where an archive keeps its directory.
        at = chance.randrange(max(len(content) - chance.choice([250, len(content)]), 0), max(len(content), 1))
        patch = chance.choice([chance.randbytes(1), b"\xff" * 4, bytes(4), b"(", b"L", b"\\", b"-"])
        content[at : at + chance.choice([len(patch)] * 4 + [0, 9])] = patch
    return bytes(content)


def with_odd_field(members, chance):
    node = manifest = json.loads(members["manifest.json"])
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], (dict, list)) and chance.random() < 0.8):
            node[key] = chance.choice(ODD)
            return archived({**members, "manifest.json": json.dumps(manifest)})
        node = node[key]


def with_odd_rule(chance):
    dtype, shape = np.dtype(chance.choice(DTYPES)), chance.choice(SHAPES)
    size = int(np.prod(shape)) * dtype.itemsize
    values = np.frombuffer(chance.choice([chance.randbytes(size), b"\xff" * size]), dtype).reshape(shape)
    low, high, ignored = chance.choices(NUMBERS, k=3)
    rule = {"kind": chance.choice(list(KINDS)), "low": low, "high": high, "ignore": [ignored]}
    rule["column"] = chance.choice([None, -1, 2])
    excerpt = {"shape": chance.choice([[], [9], [2**62, 2**62]]), "start": chance.choice([0, 1])}
    return edited(values, rule, **chance.choice([{"shape": list(shape)}, excerpt]))


def mutant(chance):
    sample = chance.choice(sorted(SAMPLES.glob("dump-*.npz")))
    members, way = members_of(sample), chance.randrange(4)
    if way == 0:
        return scrambled(sample.read_bytes(), chance)
    if way == 1:  # inside the archive, so that the checksum holds
        name = chance.choice(list(members))
        return archived({**members, name: scrambled(members[name], chance)})
    return with_odd_field(members, chance) if way == 2 else with_odd_rule(chance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seeds", [400, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_mutated_dump_is_shown_or_refused_in_printable_text(tmp_path, seeds):
    statuses = collections.Counter()
    for seed in range(seeds):
        (tmp_path / "mutant").write_bytes(mutant(random.Random(seed)))
        status, output, errors = replay(tmp_path / "mutant")
        hidden = {each for each in output + errors if not each.isprintable() and each not in "\n\t"}
        assert {unicodedata.category(each) for each in hidden} <= {"Zs"}, seed  # tabs and spaces are kept on purpose
        assert (bool(output), errors.count("\n")) == ((False, 1) if status == 2 else (True, 0)), seed
        assert "cannot be read" not in errors, seed
        statuses[status] += 1
    assert set(statuses) == {0, 1, 2}
