"""What a run measures, in groups that can be run alone. Each yields rows that name their table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks import children, timing, workers

Row = dict[str, Any]
FRAMEWORKS = ("torch", "mindspore", "paddle")
IDLE_TARGET = 1.01  # for ops that are not guarded, and for SAFEOPS_MODE=off
SKIP_TARGET = 1.05


class Run(NamedTuple):
    device: str
    quick: bool
    longer: int

    def compare(
        self,
        workload: str,
        names: Sequence[str],
        seconds: float,
        crews: int,
        function: Callable = workers.compare,
    ) -> list[Row]:
        """`seconds` is for the rounds alone; every crew of workers also takes time to start."""
        seconds, crews = (seconds / 10, 1) if self.quick else (seconds * self.longer, crews * self.longer)
        framework = workload.partition(".")[0]
        arguments = (workload, list(names), self.device, seconds, crews)
        rows = children.call(framework, function, *arguments, variables=workers.FIXED_ALLOCATOR)
        return [{**row, "framework": framework, "device": self.device} for row in rows]

    def target(self, ratio: float | None) -> float | None:
        return ratio if self.device == "cpu" else None


def _rivals(workload: str) -> list[str]:
    return ["assert", "dispatch mode"] if workload.startswith("torch") else ["assert"]


def step(workload: str, target: float | None, seconds: float, crews: int, run: Run) -> Iterator[Row]:
    (row,) = run.compare(workload, ["safeops", *_rivals(workload)], seconds, crews, workers.compare_steps)
    yield {**row, "table": "steps", "target": run.target(target)}


def mindspore(run: Run) -> Iterator[Row]:
    yield from step("mindspore.classifier:step", 1.05, 4, 4, run)


def modes(run: Run) -> Iterator[Row]:
    """All but DLRM have BatchNorm, whose statistics `skip` must be able to restore."""
    for workload, target, seconds, crews in (
        ("torch.yolo11n:step", SKIP_TARGET, 10, 2),
        ("torch.dlrm:step", None, 2, 2),
        ("mindspore.classifier:step", SKIP_TARGET, 3, 2),
        ("paddle.classifier:step", SKIP_TARGET, 2, 3),
    ):
        (row,) = run.compare(workload, ["defer", "skip"], seconds, crews)
        yield {**row, "table": "modes", "target": run.target(target)}


def ops(framework: str, seconds: float, run: Run) -> Iterator[Row]:
    for row in run.compare(f"{framework}.ops:guarded", ["safeops", *_rivals(framework)], seconds, 2):
        yield {**row, "table": "ops"}


def idle(run: Run) -> Iterator[Row]:
    target = run.target(IDLE_TARGET)
    for framework in FRAMEWORKS:
        names = ["safeops", "off", *(["dispatch mode"] if framework == "torch" else [])]
        for row in run.compare(f"{framework}.ops:unguarded", names, 2, 6):
            yield {**row, "table": "unguarded", "target": target}
    for row in run.compare("torch.dlrm:step", ["off"], 2, 4):
        yield {**row, "table": "off", "target": target}


def remedies(run: Run) -> Iterator[Row]:
    for row in run.compare("torch.ops:rewritten", ["safeops", "rewrite"], 2, 2):
        yield {**row, "table": "rewrite"}
    on_device = run._replace(device=workers.SIMULATED) if run.device == "cpu" else run
    for row in on_device.compare("torch.ops:sent_to_host", ["fallback"], 2, 2):
        yield {**row, "table": "fallback"}


def syncs(run: Run) -> Iterator[Row]:
    models = ("dlrm",) if run.quick else ("yolo11n", "gpt2", "anchor_yolo", "dlrm")
    for row in children.call("torch", workers.count_syncs, [f"torch.{model}:step" for model in models]):
        yield {**row, "table": "syncs"}


_IMPORTS = """
from time import perf_counter as now
start = now()
import {}
middle = now()
import safeops.auto
end = now()
"""


def imports(run: Run) -> Iterator[Row]:
    """Both times come from one process, since a framework's import varies by more than safeops adds to it."""
    for framework, module in (("torch", "sys"), *zip(FRAMEWORKS, FRAMEWORKS)):
        measure = functools.partial(
            children.evaluate, framework, _IMPORTS.format(module), "middle - start, end - start"
        )
        alone, both = zip(*(measure() for _ in range(2 if run.quick else 3)))
        yield {"table": "imports", "name": None if module == "sys" else module, **timing.summarize(both, alone)}


def nms(run: Run) -> Iterator[Row]:
    setup, expression = "from benchmarks import nms", f"nms.implementation(), nms.measure({run.quick})"
    implementation, rows = children.evaluate("torch", setup, expression)
    return ({**row, "implementation": implementation} for row in rows)


GROUPS: dict[str, Callable[[Run], Iterator[Row]]] = {
    "yolo11n": functools.partial(step, "torch.yolo11n:step", 1.02, 16, 3),
    "gpt2": functools.partial(step, "torch.gpt2:step", 1.02, 10, 4),
    "anchor-yolo": functools.partial(step, "torch.anchor_yolo:step", 1.03, 17, 3),
    "generate": functools.partial(step, "torch.gpt2:generate", 1.04, 6, 4),
    "dlrm": functools.partial(step, "torch.dlrm:step", 1.20, 4, 5),
    "mindspore": mindspore,
    "paddle": functools.partial(step, "paddle.classifier:step", 1.05, 3, 5),
    "modes": modes,
    "torch-ops": functools.partial(ops, "torch", 8),
    "mindspore-ops": functools.partial(ops, "mindspore", 5),
    "paddle-ops": functools.partial(ops, "paddle", 4),
    "idle": idle,
    "remedies": remedies,
    "syncs": syncs,
    "imports": imports,
    "nms": nms,
}
