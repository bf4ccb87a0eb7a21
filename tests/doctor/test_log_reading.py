"""Logs as people save and paste them, and input that is no log at all."""

import gzip
import html
import io
import json
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from safeops._doctor.logs import stream
from safeops._doctor.logs.advice import diagnose
from tests.process import environment

LOGS = {path.stem: path.read_text(encoding="utf-8") for path in Path(__file__).with_name("logs").iterdir()}
HEALTHY = "epoch 3:  41%|████      | 507018/719000 loss=0.719 损失\r".encode()


def read(data):
    return diagnose(stream.blocks(io.BytesIO(data)), ())


def advice(diagnosis):
    return {fault.name for fault in diagnosis.faults}, diagnosis.op, diagnosis.verdict, diagnosis.steps


SAVED = {
    "utf-8 with a mark": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le without a mark": lambda log: log.encode("utf-16-le"),
    "utf-16-be": lambda log: ("\ufeff" + log).encode("utf-16-be"),
    "carriage returns only": lambda log: log.replace("\n", "\r").encode(),
    "utf-8 with a torn end": lambda log: (log + "█").encode()[:-1],
    "utf-32": lambda log: log.encode("utf-32"),
    "after the hole that rotation leaves": lambda log: bytes(4097) + b"\n" + log.encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip cut short": lambda log: gzip.compress(log.encode())[:-6],
    "colours": lambda log: re.sub(r"(\w+)", "\x1b[1;31m\\1\x1b[0m", log).encode(),
    "colours as a pager shows them": lambda log: re.sub(r"(\w+)", r"^[[31m\1^[[0m", log).encode(),
    "html": lambda log: html.escape(log).replace("&#x27;", "'").replace(" ", "&nbsp;").encode(),
    "after a long progress bar": lambda log: HEALTHY * 12_000 + b"\n" + log.encode(),
}
PASTED = {
    # These lose their Chinese characters, and the lines around those give the diagnosis.
    "gbk": lambda log: log.replace("\n", "\r\n").encode("gbk"),
    "gbk after utf-8": lambda log: "开始训练了\n".encode() + log.encode("gbk"),
    "utf-16-be without a mark": lambda log: log.encode("utf-16-be"),
    "lines joined by spaces": lambda log: " ".join(log.split()).encode(),
    "lines run together": lambda log: log.replace("\n", "").encode(),
    "wrapped at 80 columns": lambda log: re.sub(r"(.{80})", "\\1\n", log).encode(),
    "in a JSON string": lambda log: json.dumps({"log": log}).encode(),
    "utf-16 appended to utf-8": lambda log: b"started\n" * 99 + log.encode("utf-16-le"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_log_reads_as_the_original(form):
    for log in LOGS.values():
        assert read(SAVED[form](log)) == read(log.encode())


@pytest.mark.parametrize("form", PASTED)
def test_a_mangled_log_gives_the_same_advice_and_line_number(form):
    for log in LOGS.values():
        mangled, original = read(PASTED[form](log)), read(log.encode())
        assert advice(mangled) == advice(original)
        if original.line:
            assert re.search(r"\w+\.py:\d+", original.line.place)[0] in mangled.line.place


def test_a_fault_is_found_wherever_a_block_ends(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK", 8192)
    log = LOGS["ascend-index-put"].encode()
    for offset in range(0, len(log), 13):
        assert read(b"." * (stream.BLOCK - offset) + b"\n" + log + b"." * 9000) == read(log)


@pytest.mark.parametrize("filler", [HEALTHY, b"0.507"], ids=["progress bars", "one endless word"])
def test_memory_does_not_grow_with_the_log(filler):
    data = filler * (24_000_000 // len(filler)) + b" " + LOGS["paddle-nms"].encode()
    tracemalloc.start()
    try:
        diagnosis = read(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert diagnosis.faults[0].code == 719
    assert peak < 8_000_000


@pytest.mark.slow
@pytest.mark.parametrize("space", [" \n", ""], ids=["lines", "no white space"])
def test_a_gigabyte_is_read_in_constant_memory(space):
    generator = random.Random(0)
    line = "\x1b[32m10:04:01\x1b[0m [INFO] 41%|████  | step {}/719000 损失={:.6f} top1_error={:.4f} device=cuda:0\n"
    lines = (line.format(generator.randrange(719000), generator.random(), generator.random()) for _ in range(9000))
    filler = re.sub(r"\s", lambda match: match[0] * (match[0] in space), "".join(lines)).encode()
    code = (
        "import re, time; from safeops._cli import main; main(['explain']); "
        "print(time.process_time(), re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) as process:
        for _ in range(10**9 // len(filler) + 1):
            process.stdin.write(filler)
        output = process.communicate(LOGS["paddle-nms"].encode())[0].decode()
    seconds, peak = map(float, output.split()[-2:])
    print(f"{seconds:.0f} s of CPU time, {peak / 1024:.0f} MiB at most")
    assert "NMS is likely innocent" in output
    assert peak < 64 * 1024


@pytest.mark.parametrize(
    "data",
    [
        b"retcode: 507018 fault op_name=Gather" + b"1" * 400 + b"x",
        b"CUDA error 719 cuda error" + b" " * 200_000 + b"700 35 209",
        b"Bus error " + b'File "' * 30_000,
        b"Bus error " + b"\x1b[" * 100_000,
        b'Bus error File "a.py", line ' + b"9" * 5000,
        ("Bus error " + "\u2502 a/b.py \u2502\n" * 9000).encode(),
        b"Bus error " + b"In user code: a/" * 9000,
        b"a/" * 30_000 + b".cu:1 Assertion " + b"a/" * 30_000,
        b"Bus error " + b"a.py in f\n" * 9000,
    ],
    ids=["op", "code", "frames", "colours", "line number", "Rich", "exporter", "folders", "IPython"],
)
def test_input_that_would_make_a_pattern_backtrack_is_read(data):
    assert read(data).faults


def test_damaged_logs_never_raise():
    generator = random.Random(0)
    samples = [form(log) for log in LOGS.values() for name, form in SAVED.items() if "long" not in name]
    outcomes = set()
    for _ in range(600):
        data = bytearray(generator.choice(samples))
        for _ in range(generator.randint(1, 12)):
            at = generator.randrange(len(data) + 1)
            data[at : at + generator.choice([0, 1, 7, 300])] = generator.randbytes(generator.randint(0, 4))
        try:
            outcomes.add(bool(read(bytes(data)).faults))
        except stream.UnreadableError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}
