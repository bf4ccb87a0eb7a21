"""What a run measures, in groups that can be run alone. Each yields rows that name their table."""

from __future__ import annotations

import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import children, comparisons, timing, variants, workers

Row = dict[str, Any]
FRAMEWORKS = ("torch", "mindspore", "paddle")
IDLE_TARGET = 1.01  # for ops that are not guarded, and for SAFEOPS_MODE=off
SAMPLES_TARGET = 1.01
LOADER_TARGET, LOADER_BYTES_TARGET = 1.05, 16 * 2**20
SCAN_TARGETS, SCAN_ROWS = {"clean": 1.1, "one_in_a_hundred": 2}, (20_000, 200_000)
TRACE_TARGET = 3
COMPILED_TARGET, COLD_COMPILE_TARGET = 1.02, 1.10
STATIC_TARGET, STATIC_COMPILE_TARGET = 1.03, 1.15
DLRM_TARGET = 1.03
GATE_TARGET = 0.2  # the host time that the gate adds to a lookup, over what the portable checks add
# For each checked call, in a step of lookups and losses.
LAUNCH_TARGETS = {"portable": 2.5, "portable async": 4, "portable defer": 4}


class Run(NamedTuple):
    device: str
    quick: bool
    longer: int
    portable_only: bool = False

    @property
    def on_cuda(self) -> bool:
        return self.device.partition(":")[0] == "cuda"

    def paths(self, workload: str) -> list[str]:
        """The native path is torch's."""
        return ["native", "portable"] if workload.startswith("torch") and not self.portable_only else ["portable"]

    def call(self, function: Callable, workload: str, *arguments: Any, **variables: str) -> Any:
        """Run one of `comparisons` in the environment of the workload's framework."""
        options = {"variables": {**workers.FIXED_ALLOCATOR, **variables}, "cores": children.cores_for(self.device)}
        return children.call(workload.partition(".")[0], function, workload, self.device, *arguments, **options)

    def compare(self, workload: str, names: Sequence[str], seconds: float, crews: int) -> list[Row]:
        """`seconds` is for the rounds alone; every crew of workers also takes time to start."""
        seconds, crews = (seconds / 10, 1) if self.quick else (seconds * self.longer, crews * self.longer)
        return self._labelled(workload, self.call(comparisons.fixed, workload, list(names), seconds, crews))

    def resolve(
        self,
        workload: str,
        targets: Mapping[str, float | None],
        budget: float,
        rivals: Sequence[str] = (),
        measure: str = "time",
        **variables: str,
    ) -> list[Row]:
        """Measure until the figures can be judged, for `budget` seconds at most."""
        arguments = (dict(targets), list(rivals), budget / 100 if self.quick else budget * self.longer, measure)
        return self._labelled(workload, self.call(comparisons.sequential, workload, *arguments, **variables))

    def _labelled(self, workload: str, rows: list[Row]) -> list[Row]:
        return [{**row, "framework": workload.partition(".")[0], "device": self.device} for row in rows]

    def target(self, ratio: float | None) -> float | None:
        return ratio if self.device == "cpu" else None


def _rivals(workload: str) -> list[str]:
    return ["assert", "dispatch mode"] if workload.startswith("torch") else ["assert"]


def step(workload: str, target: float, budget: float, run: Run) -> Iterator[Row]:
    """In torch the target is for the native path."""
    in_torch, intercepted = workload.startswith("torch"), None
    judged = "native" if in_torch else "portable"
    targets = {path: run.target(target) if path == judged else None for path in run.paths(workload)}
    (row,) = run.resolve(workload, targets, budget, _rivals(workload))
    if in_torch:
        found = run.call(comparisons.counts, workload, {"stock": ["selected"], "portable": ["selected"]})
        intercepted = found["portable"]["selected"] - found["stock"]["selected"]
    yield {**row, "table": "steps", "intercepted_calls": intercepted}


def gpu_step(workload: str, in_raise: float, in_defer: float, run: Run) -> Iterator[Row]:
    """The targets are what a prototype of the native path reached on an H100. It had no `async` or `skip`."""
    workload = f"torch.gpu.{workload}"
    goals = {"native": in_raise, "native defer": in_defer} if run.on_cuda else {}
    targets = {name: goals.get(name) for name in variants.in_each_mode(run.paths(workload)[0])}
    (row,) = run.resolve(workload, targets, 300, ["blocking"] if run.on_cuda else [])
    checked = run.call(comparisons.counts, workload, {"portable": ["checked"]})["portable"]["checked"]
    yield {**row, "table": "gpu", "checked_calls": checked}


def modes(run: Run) -> Iterator[Row]:
    """All but DLRM have BatchNorm, whose statistics `skip` must be able to restore."""
    budgets = {"torch.yolo11n": 120, "torch.dlrm": 30, "mindspore.classifier": 40, "paddle.classifier": 30}
    for model, budget in budgets.items():
        names = [name for path in run.paths(model) for name in variants.in_each_mode(path)[1:]]
        (row,) = run.resolve(f"{model}:step", dict.fromkeys(names), budget)
        yield {**row, "table": "modes"}


def samples(run: Run) -> Iterator[Row]:
    """The figures include the checks, so they are a bound on what noting each batch's indices costs."""
    for workload in ("torch.loaded:text", "torch.loaded:images"):
        (row,) = run.resolve(workload, {run.paths(workload)[0]: run.target(SAMPLES_TARGET)}, 80)
        yield {**row, "table": "samples"}


def loaders(run: Run) -> Iterator[Row]:
    for workload in ("torch.big_batches:by_tensor", "torch.big_batches:by_list"):
        path = run.paths(workload)[0]
        (row,) = run.resolve(workload, {path: run.target(LOADER_TARGET)}, 40)
        grown = run.call(comparisons.counts, workload, {name: ["grown_bytes"] for name in ("stock", path)})
        held = grown[path]["grown_bytes"] - grown["stock"]["grown_bytes"]
        yield {**row, "table": "loaders", "held_bytes": held, "held_target": LOADER_BYTES_TARGET}


def scan(run: Run) -> Iterator[Row]:
    """Here stock is a plain pass under `no_grad`, over clean data."""
    for workload, target in SCAN_TARGETS.items():
        path = run.paths("torch")[0]
        (row,) = run.resolve(f"torch.scanned:{workload}", {path: run.target(target)}, 70)
        yield {**row, "table": "scan"}
    setup = "from benchmarks.workloads.torch import scanned"
    peaks = {rows: children.evaluate("torch", setup, f"scanned.peak_bytes({rows})") for rows in SCAN_ROWS}
    yield {"table": "scan memory", "peaks": peaks}


def trace(run: Run) -> Iterator[Row]:
    """`detect_anomaly` does less: it sees only the backward pass, and only NaN."""
    (row,) = run.resolve("torch.gpt2:step", {"trace": run.target(TRACE_TARGET), "detect anomaly": None}, 100)
    yield {**row, "table": "trace"}


def compiled(run: Run) -> Iterator[Row]:
    """Each variant compiles once, alone and with an empty cache. The timed crews load that, the control stock's."""
    workload, paths = "torch.gpt2:compiled_step", run.paths("torch")
    # Inductor keeps its precompiled headers outside the cache, so the first variant would build them for all.
    children.evaluate("torch", "import torch", "torch.compile(lambda x: x.exp().sum())(torch.ones(64)).item()")
    with tempfile.TemporaryDirectory() as folder:
        caches = {variants.CACHES: folder}
        seconds = run.call(comparisons.first_calls, workload, paths, **caches)
        yield {"table": "compiling", "seconds": seconds, "target": COLD_COMPILE_TARGET}
        (row,) = run.resolve(workload, dict.fromkeys(paths, run.target(COMPILED_TARGET)), 120, **caches)
    yield {**row, "table": "compiled"}


def static(workload: str, run: Run) -> Iterator[Row]:
    """A training step that MindSpore or Paddle has compiled. Neither keeps a compiled graph on disk by default."""
    tries = [run.call(comparisons.first_calls, workload, ["portable"]) for _ in range(1 if run.quick else 5)]
    seconds = {name: statistics.median(each[name] for each in tries) for name in tries[0]}
    yield {"table": "compiling", "seconds": seconds, "runs": len(tries), "target": STATIC_COMPILE_TARGET}
    (row,) = run.resolve(workload, {"portable": run.target(STATIC_TARGET)}, 120)
    yield {**row, "table": "compiled"}


def ops(framework: str, seconds: float, run: Run) -> Iterator[Row]:
    for row in run.compare(f"{framework}.ops:guarded", [*run.paths(framework), *_rivals(framework)], seconds, 2):
        yield {**row, "table": "ops"}


def idle(run: Run) -> Iterator[Row]:
    target = run.target(IDLE_TARGET)
    for framework in FRAMEWORKS:
        targets = dict.fromkeys([*run.paths(framework), "off"], target)
        rivals = ["dispatch mode"] if framework == "torch" else []
        for row in run.resolve(f"{framework}.ops:unguarded", targets, 20, rivals):
            yield {**row, "table": "unguarded"}
    for row in run.resolve("torch.dlrm:step", {"off": target}, 20):
        yield {**row, "table": "off"}


def remedies(run: Run) -> Iterator[Row]:
    for row in run.compare("torch.ops:rewritten", ["portable", "rewrite"], 2, 2):
        yield {**row, "table": "rewrite"}
    on_device = run._replace(device=workers.SIMULATED) if run.device == "cpu" else run
    for row in on_device.compare("torch.ops:sent_to_host", ["fallback"], 2, 2):
        yield {**row, "table": "fallback"}


def votes(run: Run) -> Iterator[Row]:
    from benchmarks.votes import counts  # it imports torch

    yield from ({**row, "table": "votes"} for row in children.call("torch", counts))


def costs(run: Run) -> Iterator[Row]:
    """Syncs, launches and host time of the portable checks, on the simulated device."""
    run, names = run._replace(device=workers.SIMULATED), variants.in_each_mode("portable")
    checks_only = {"SAFEOPS_DISABLE": "ascend-index-put"}  # that patch's rewrite adds launches that are no check
    wanted = {name: ["syncs", "launches"] for name in ("stock", *names)}
    wanted["portable"].append("checked")
    budgets = {"lookups": 15, "dlrm": 20, **({} if run.quick else {"yolo11n": 50, "gpt2": 30, "anchor_yolo": 60})}
    for model, budget in budgets.items():
        workload = f"torch.{model}:step"
        counts = run.call(comparisons.counts, workload, wanted, **checks_only)
        (row,) = run.resolve(workload, dict.fromkeys(names), budget, (), "host_time", **checks_only)
        yield {
            **row,
            "table": "costs",
            "checked_calls": counts["portable"].pop("checked"),
            "counts": counts,
            "launch_targets": LAUNCH_TARGETS if model == "lookups" else {},
        }


def gate(run: Run) -> Iterator[Row]:
    """The gate's host time: in front of the simulated device, where it launches torch's ops, and on the CPU."""
    if run.portable_only:
        return
    simulated, names = run._replace(device=workers.SIMULATED), ["native async", "portable async"]
    (row,) = simulated.resolve("torch.serving:lookups", dict.fromkeys(names), 40, (), "host_time")
    yield {**row, "table": "gate", "target": GATE_TARGET}
    (row,) = run.resolve("torch.dlrm:step", dict.fromkeys(["native", "native async"], run.target(DLRM_TARGET)), 90)
    yield {**row, "table": "gate step"}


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


Group = Callable[[Run], Iterator[Row]]
# Each has its target, and its budget in seconds.
_TORCH_STEPS: dict[str, Group] = {
    "yolo11n": functools.partial(step, "torch.yolo11n:step", 1.02, 150),
    "gpt2": functools.partial(step, "torch.gpt2:step", 1.02, 100),
    "anchor-yolo": functools.partial(step, "torch.anchor_yolo:step", 1.02, 170),
    "generate": functools.partial(step, "torch.gpt2:generate", 1.03, 110),
    "dlrm": functools.partial(step, "torch.dlrm:step", DLRM_TARGET, 50),
}
# Each has its targets for `raise` and `defer`.
_GPU_STEPS: dict[str, Group] = {
    "gpu-gpt2": functools.partial(gpu_step, "language:gpt2", 1.03, 1.00),
    "gpu-resnet50": functools.partial(gpu_step, "vision:resnet50", 1.11, 1.00),
    "gpu-generate": functools.partial(gpu_step, "language:generate", 1.00, 1.03),
    "gpu-mixtral": functools.partial(gpu_step, "language:mixtral", 1.11, 1.04),
    "gpu-yolo11n": functools.partial(gpu_step, "vision:yolo11n", 1.03, 1.03),
    "gpu-mask-rcnn": functools.partial(gpu_step, "vision:mask_rcnn", 1.05, 1.02),
    "gpu-anchor-yolo": functools.partial(gpu_step, "vision:anchor_yolo", 1.04, 1.04),
    "gpu-graph-attention": functools.partial(gpu_step, "sparse:graph_attention", 1.21, 1.11),
    "gpu-dlrm": functools.partial(gpu_step, "sparse:dlrm", 1.15, 1.20),
    "gpu-compiled-gpt2": functools.partial(gpu_step, "language:compiled_gpt2", 1.03, 0.97),
    "gpu-compiled-decoding": functools.partial(gpu_step, "language:compiled_decoding", 1.09, 1.07),
}
GROUPS: dict[str, Group] = {
    **_GPU_STEPS,
    **_TORCH_STEPS,
    "mindspore": functools.partial(step, "mindspore.classifier:step", 1.05, 50),
    "mindspore-graph": functools.partial(static, "mindspore.yolo:graph_step"),
    "paddle": functools.partial(step, "paddle.classifier:step", 1.05, 30),
    "paddle-static": functools.partial(static, "paddle.ppyoloe:step"),
    "modes": modes,
    "samples": samples,
    "loaders": loaders,
    "scan": scan,
    "trace": trace,
    "compiled": compiled,
    "torch-ops": functools.partial(ops, "torch", 8),
    "mindspore-ops": functools.partial(ops, "mindspore", 5),
    "paddle-ops": functools.partial(ops, "paddle", 4),
    "idle": idle,
    "remedies": remedies,
    "costs": costs,
    "gate": gate,
    "votes": votes,
    "imports": imports,
    "nms": nms,
}
SETS = {"torch-steps": list(_TORCH_STEPS), "gpu": list(_GPU_STEPS)}


def chosen(names: Sequence[str] | None, run: Run) -> list[str]:
    """The groups that some names of groups and sets stand for. With none, all that suit the device."""
    if not names:
        return [group for group in GROUPS if run.on_cuda or group not in _GPU_STEPS]
    return list(dict.fromkeys(group for name in names for group in SETS.get(name, [name])))
