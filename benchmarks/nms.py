"""Host NMS against the alternatives, and its time and memory at scale: `python -m benchmarks --only nms`.

safeops and torchvision start from torch tensors. The other libraries are handed the arrays that they want,
converted beforehand. Calls rotate through several scenes, since a CPU learns the branches of a repeated one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import children, timing
from safeops import _nms, ops

THRESHOLD = 0.5
REFERENCE = "safeops on NumPy arrays"
TARGETS = {(100, 30): 3, (1_000, 30): 8}  # times as fast as torchvision, by boxes and boxes for each object

# Takes boxes and scores, converts them, and returns the call to time, which gives the kept indices.
Contender = Callable[[np.ndarray, np.ndarray], Callable[[], Any]]


def detections(count: int, per_object: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Jittered boxes around objects of log-normal size, in an image 1,280 pixels square."""
    rng, objects = np.random.default_rng(seed), count // per_object
    centres = rng.uniform(0, 1280, (objects, 2))
    sides = rng.lognormal(4, 0.7, (objects, 1)) * rng.lognormal(0, 0.25, (objects, 2))
    owner = rng.integers(0, objects, count)
    centres = centres[owner] + rng.normal(0, 0.12, (count, 2)) * sides[owner]
    sides = sides[owner] * rng.lognormal(0, 0.12, (count, 2))
    boxes = np.hstack([centres - sides / 2, centres + sides / 2])
    boxes -= boxes.min()  # lsnms refuses negative coordinates.
    return boxes.astype(np.float32), rng.uniform(0.01, 1, count).astype(np.float32)


def hard_scenes(count: int) -> dict[str, np.ndarray]:
    rng, signs = np.random.default_rng(0), np.array([-1, -1, 1, 1])
    some_huge = np.tile(rng.uniform(0, 10_000, (count, 2)), 2) + rng.uniform(2, 8, (count, 4)) * signs
    some_huge[:100] += rng.uniform(0, 10_000, (100, 4)) * signs
    return {
        "detector-like": detections(count, 10)[0],
        "all identical": np.tile(signs, (count, 1)),
        "all overlapping": rng.uniform(1, 500, (count, 4)) * signs,
        "100 huge among small": some_huge,
    }


@contextlib.contextmanager
def without_kernel() -> Iterator[None]:
    reason, _nms._why_no_kernel = _nms._why_no_kernel, "switched off"
    try:
        yield
    finally:
        _nms._why_no_kernel = reason


def torch_contenders() -> dict[str, Contender]:
    import cv2
    import lsnms  # type: ignore[import-untyped]
    import powerboxes  # type: ignore[import-untyped]
    import torch
    import torchvision

    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    def on_tensors(nms: Callable) -> Contender:
        return lambda b, s: functools.partial(nms, torch.from_numpy(b), torch.from_numpy(s), THRESHOLD)

    def in_powerboxes(nms: Callable) -> Contender:
        return lambda b, s: functools.partial(nms, b, s.astype(np.float64), THRESHOLD, 0)

    def in_opencv(boxes: np.ndarray, scores: np.ndarray) -> Callable:
        rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        return functools.partial(cv2.dnn.NMSBoxes, rectangles, scores.tolist(), 0, THRESHOLD)

    return {
        "safeops": on_tensors(ops.nms),
        "torchvision": on_tensors(torchvision.ops.nms),
        "lsnms": lambda b, s: functools.partial(lsnms.nms, b, s, THRESHOLD),
        "powerboxes nms": in_powerboxes(powerboxes.nms),
        "powerboxes rtree_nms": in_powerboxes(powerboxes.rtree_nms),
        "OpenCV": in_opencv,
        "safeops without C": on_tensors(without_kernel()(ops.nms)),
    }


def paddle_contenders() -> dict[str, Contender]:
    import paddle

    def multiclass(boxes: np.ndarray, scores: np.ndarray) -> Callable:
        inputs = paddle.to_tensor(boxes[None]), paddle.to_tensor(scores[None, None])
        return lambda: paddle._C_ops.multiclass_nms3(*inputs, None, 0.0, -1, -1, THRESHOLD, True, 1.0, -1)[1]

    def plain(boxes: np.ndarray, scores: np.ndarray) -> Callable:
        return functools.partial(paddle.vision.ops.nms, paddle.to_tensor(boxes), THRESHOLD, paddle.to_tensor(scores))

    return {"Paddle nms": plain, "Paddle multiclass_nms3": multiclass}


def timer(scenes: list[Callable[[], Any]]) -> Callable[[], float]:
    """Gives the seconds per call, from as many passes through the scenes as fill 10 ms."""

    def one_pass() -> None:
        for call in scenes:
            call()

    passes = 1

    def turn() -> float:
        nonlocal passes
        seconds = timing.seconds_per_call(one_pass, passes)
        passes = timing.calls_to_fill(0.01, seconds)
        return seconds / len(scenes)

    return turn


def race(contenders: dict[str, Contender], count: int, per_object: int, rounds: int) -> dict[str, dict]:
    """Each contender's seconds per call in every round, and whether it keeps the same boxes as safeops."""
    scenes = [detections(count, per_object, seed) for seed in range(math.ceil(10_000 / count))]
    entrants: dict[str, Contender] = {REFERENCE: lambda b, s: functools.partial(ops.nms, b, s, THRESHOLD), **contenders}
    calls = {name: [prepare(*scene) for scene in scenes] for name, prepare in entrants.items()}
    kept = {name: set(np.asarray(each[0]()).ravel().tolist()) for name, each in calls.items()}
    seconds = timing.take_turns({name: timer(each) for name, each in calls.items()}, range(rounds))
    return {name: {"seconds": seconds[name], "agrees": kept[name] == kept[REFERENCE]} for name in calls}


def race_paddle(settings: list[list[int]]) -> list[dict]:
    return [race(paddle_contenders(), *setting) for setting in settings]


def measure_speed(quick: bool) -> Iterator[dict]:
    counts = [100, 1_000] if quick else [100, 1_000, 10_000, 30_000]
    scenes = sorted({*itertools.product(counts, (10, 50)), *TARGETS})
    settings = [[count, per_object, 5 if quick or count > 1_000 else 15] for count, per_object in scenes]
    contenders = torch_contenders()
    for setting, in_paddle in zip(settings, children.call("paddle", race_paddle, settings)):
        here = race(contenders, *setting)
        # Paddle ran in another process; the reference, timed in both, converts its times to this one's.
        scale = np.divide(here[REFERENCE]["seconds"], in_paddle[REFERENCE]["seconds"])
        converted = {name: {**each, "seconds": (scale * each["seconds"]).tolist()} for name, each in in_paddle.items()}
        for name, result in {**here, **converted}.items():
            yield {
                "table": "nms speed",
                "boxes": setting[0],
                "per_object": setting[1],
                "contender": name,
                **timing.summarize(result["seconds"], here["safeops"]["seconds"]),
                "agrees": result["agrees"],
                "target": TARGETS.get((setting[0], setting[1])) if name == "torchvision" else None,
            }


def peak_bytes() -> int | None:
    """Only Linux tells the peak of this program alone; getrusage would include its parent's."""
    if not sys.platform.startswith("linux"):
        return None
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def run_once(folder: str, use_kernel: bool) -> dict:
    boxes, scores = np.load(f"{folder}/boxes.npy"), np.load(f"{folder}/scores.npy")
    with contextlib.nullcontext() if use_kernel else without_kernel():
        before, kept = peak_bytes(), []
        seconds = timing.seconds_per_call(lambda: kept.append(len(ops.nms(boxes, scores, THRESHOLD))), 1)
        after = peak_bytes()
    return {"kept": kept[0], "seconds": seconds, "peak_bytes": after - before if before and after else None}


def measure_scale(quick: bool) -> Iterator[dict]:
    runs = [(30_000, True)] if quick else [(30_000, True), (300_000, True), (300_000, False)]
    with tempfile.TemporaryDirectory() as folder:
        for count, use_kernel in runs:
            np.save(f"{folder}/scores.npy", np.random.default_rng(1).random(count, np.float32))
            for scene, boxes in hard_scenes(count).items():
                np.save(f"{folder}/boxes.npy", boxes.astype(np.float32))
                contender = "safeops" if use_kernel else "safeops without C"
                result = children.call("torch", run_once, folder, use_kernel)
                yield {"table": "nms scale", "boxes": count, "scene": scene, "contender": contender, **result}


def measure(quick: bool) -> list[dict]:
    """Rows of two tables, told apart by their "table" key. `quick` leaves out the large sizes."""
    return [*measure_speed(quick), *measure_scale(quick)]


def implementation() -> str:
    return _nms.implementation()
