"""The C kernel's safety, and the flavours of it that this machine's build does not use."""

import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

from safeops._nms import _kernel, sweep
from tests.nms.cases import FAMILIES, cases
from tests.process import ROOT, output_of, run_script

STRICT = ["-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Wpedantic", "-Wvla", "-Werror"]
SANITIZERS = ["-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def workload():
    """Input for driver.c, and the NumPy path's answers."""
    stream, expected = [], []
    for family in FAMILIES:
        for boxes, scores, threshold, classes in [*cases(family, "f4", 20), *cases(family, "f8", 20)]:
            if threshold < 0:
                continue
            scores = scores.astype(np.float64)
            stream.append(struct.pack("d3q", threshold, len(boxes), boxes.itemsize == 8, classes is not None))
            stream += [array.tobytes() for array in (boxes, scores, classes) if array is not None]
            expected.append(sweep.keep(boxes, scores, threshold, classes).tolist())
    return b"".join(stream), expected


def check_driver(folder, workload, compiler, simd, emulator=()):
    program, (stream, expected) = folder / "driver", workload
    sources = ["-I", ROOT / "safeops/_nms", ROOT / "tests/nms/driver.c"]
    output_of(subprocess.run([*compiler, *STRICT, *sources, "-o", program, "-lm"], capture_output=True))
    flavour, *lines = output_of(
        subprocess.run([*emulator, program], input=stream, capture_output=True, timeout=300)
    ).splitlines()
    assert flavour.decode() == simd
    assert [list(map(int, line.split())) for line in lines] == expected


@pytest.mark.parametrize(("flags", "simd"), [([], _kernel.SIMD), (["-DNMS_NO_SIMD"], "no SIMD")])
def test_sanitizers_find_nothing_even_when_allocations_fail(tmp_path, workload, flags, simd):
    check_driver(tmp_path, workload, ["cc", *SANITIZERS, *flags], simd)


@pytest.mark.slow
def test_neon_agrees_on_an_emulated_arm(tmp_path, workload):
    """Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user."""
    check_driver(tmp_path, workload, ["aarch64-linux-gnu-gcc", "-O3", "-static"], "NEON", ["qemu-aarch64"])


@pytest.mark.parametrize(
    ("box_bytes", "score_bytes", "class_bytes"),
    [(16, 16, 0), (48, 16, 0), (0, 8, 0), (32, 16, 8), (16, 0, 0)],
)
def test_arrays_of_different_lengths_are_refused(box_bytes, score_bytes, class_bytes):
    with pytest.raises(ValueError, match="differ in length"):
        _kernel.keep(bytes(box_bytes), bytes(score_bytes), 0.5, bytes(class_bytes))


@pytest.mark.parametrize(("box_bytes", "score_bytes", "class_bytes"), [(16, 8, 0), (32, 4, 0), (16, 0, 0), (32, 8, 8)])
def test_float32_arrays_of_different_lengths_are_refused(box_bytes, score_bytes, class_bytes):
    with pytest.raises(ValueError, match=r"differ in length|must be float32"):
        _kernel.keep_floats(bytes(box_bytes), bytes(score_bytes), 0.5, bytes(class_bytes))


@pytest.mark.parametrize("count", [511, 512])
def test_keys_of_any_width_are_sorted_with_either_size_of_digit(count):
    rng, boxes = np.random.default_rng(0), np.zeros((count, 4), np.float32).tobytes()
    for bits in range(1, 63):
        scores = rng.integers(0, 2**bits, count).view(np.float64) * rng.choice([1, (-1) ** bits], count)
        kept = np.frombuffer(_kernel.keep(boxes, scores.tobytes(), 0.5, b""), np.int64)
        assert kept.tolist() == np.argsort(-scores, kind="stable").tolist(), bits


def test_other_threads_run_while_the_kernel_does():
    boxes = np.tile(np.float32([0, 0, 1, 1]), 200_000).tobytes()
    scores, calls = np.random.default_rng(0).random(200_000).tobytes(), []
    interrupted = threading.Event()

    def call_until_interrupted():
        while len(calls) < 200 and not interrupted.is_set():
            calls.append(_kernel.keep(boxes, scores, 0.5, b""))

    # With so long an interval, this thread gets the GIL back only when the worker gives it up.
    interval, worker = sys.getswitchinterval(), threading.Thread(target=call_until_interrupted)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        interrupted.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(calls) < 200


def test_memory_is_linear_and_running_out_of_it_is_a_memory_error(tmp_path):
    source = """
        import resource
        import numpy as np
        from safeops import _nms

        def keep_within(bytes_per_box, boxes):
            with open("/proc/self/statm") as statm:
                in_use = int(statm.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + bytes_per_box * count, unlimited))
            try:
                return len(_nms.keep(boxes, scores, 0.9))
            except MemoryError:
                return "MemoryError"
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (unlimited, unlimited))

        count, rng, unlimited = 100_000, np.random.default_rng(0), resource.getrlimit(resource.RLIMIT_AS)[1]
        scores, signs = rng.random(count), np.float32([-1, -1, 1, 1])
        identical = np.tile(signs, (count, 1))
        print(keep_within(60, identical), keep_within(200, identical))

        overlapping = (1 + rng.random((count, 4), np.float32)) * signs
        some_huge = np.tile(rng.random((count, 2), np.float32) * 5000, 2) + signs
        some_huge[:500] += rng.random((500, 4), np.float32) * 5000 * signs
        print(keep_within(200, overlapping) > 100, keep_within(200, some_huge) > 0.99 * count)
    """
    # A fixed threshold makes glibc return big blocks when freed, so they do not count as in use.
    process = run_script(tmp_path, source, MALLOC_MMAP_THRESHOLD_="65536")
    assert output_of(process).split() == ["MemoryError", "1", "True", "True"]
