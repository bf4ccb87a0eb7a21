"""The probe's child process. It reports each step before taking it, as any may be its last."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Callable, NoReturn

import safeops
from safeops._core import catalog
from safeops._core.errors import is_out_of_memory
from safeops._core.evidence.history import History
from safeops._core.policy import patches
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases, patch_files
from safeops._doctor.probe.cases import Case
from safeops._doctor.probe.inquiry import Inquiry, Remedies, Result
from safeops._doctor.probe.kit import AbsentError, Kit
from safeops._doctor.probe.session import KNOWN, Job
from safeops._ops.samples import SampleDraw

_ABOUT_DTYPES = re.compile(r"dtype|data ?type|\bDT_[A-Z]|not implemented for '", re.IGNORECASE)


class Worker:
    kit: Kit

    def __init__(self, job: Job, folder: str, report: Callable[..., None]) -> None:
        self._job, self._folder, self._report = job, Path(folder), report
        known = json.loads((self._folder / KNOWN).read_text(encoding="utf-8"))
        self._known = {trial: Result(*result) for trial, result in known.items()}
        self._device = job.device
        self._selected: str | None = None
        self._remedies: Remedies = {}

    def run(self) -> NoReturn:
        for module in self._job.imports:
            with self._step(f"--import {module}"):
                _import(module)
        framework = self._job.framework
        with self._step(f"importing {framework}"):
            self.kit = importlib.import_module(f"{__package__}.{framework}_kit").KIT
            self._device = self._device or self.kit.accelerator()
        if self._device is None:
            self._end(absent=True)
        self._report(device=self._device)
        # The parent set `off`, so that an import of `safeops.auto` above would leave the kernels alone.
        os.environ.pop("SAFEOPS_MODE", None)
        safeops.disable()
        if framework == "mindspore":
            os.chdir(self._folder)  # it leaves reports of errors in the working directory
        kind = catalog.device_type(self._device)
        self._pins = patch_files.pins(framework, kind, [name for name in self._job.imports if not name.endswith(".py")])
        by_op: dict[str, list[Case]] = {}
        for row in self.kit.rows:
            by_op.setdefault(row.op, []).extend(cases.cases_of(self.kit, row) if row.suits(kind) else ())
        for listed in by_op.values():
            listed.sort(key=lambda case: case.variant.backward)  # a gradient's failure may be another op's
        self._ops = list(by_op)
        self._end(verdict=Inquiry(framework, by_op, self._attempt, kind).run(), pins=self._pins)

    def _end(self, **record: object) -> NoReturn:
        self._report(**record)
        os._exit(0)  # a framework's exit handlers may hang or crash on a faulted device

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        self._report(step=name)
        try:
            with _limit(self._job.start_seconds):
                yield
        except AbsentError:
            self._end(absent=True)
        except (Exception, SystemExit) as error:
            self._end(failed=f"failed with {_described(error)}")

    def _attempt(self, case: Case, remedies: Remedies, on_cpu: bool) -> Result:
        device = "cpu" if on_cpu else str(self._device)
        trial = f"{case} on {device} with {sorted(remedies.items())}"
        if trial not in self._known:
            self._select(device)
            self._apply(remedies)
            op = case.row.op
            progress = f"{self._ops.index(op) + 1}/{len(self._ops)} {op}"
            if remedies:
                progress = (
                    f"trying {remedies[op]} for {op}" if op in remedies else f"{op} again, with remedies for others"
                )
            self._report(trial=trial, progress=None if on_cpu and device != self._device else progress)
            with _limit(self._job.case_seconds):
                result, usable = self._try(case, catalog.device_type(device))
            if not usable:
                self._end(trial=trial, result=result, restart=True)
            self._report(trial=trial, result=result)
            self._known[trial] = result
        return self._known[trial]

    def _select(self, device: str) -> None:
        if device == self._selected:
            return
        if self._selected is not None and self.kit.one_device:
            self._end(restart=True)
        kind, number = catalog.device_type(device), device.partition(":")[2]
        with self._step(f"starting {device}"):
            self.kit.select(kind, int(number) if number else None)
            self._round_trip(kind)
        self._selected = device

    def _round_trip(self, kind: str) -> None:
        sent = SampleDraw().values(4)
        tensor = self.kit.tensor(sent, "float32")
        self.kit.backend.synchronize(kind)
        if (self.kit.backend.to_numpy(tensor) != sent).any():
            raise RuntimeError("a tensor that was copied to the device and back has changed")

    def _apply(self, remedies: Remedies) -> None:
        """Through patch files, as the user's job will, and with the built-in ones off."""
        if remedies == self._remedies:
            return
        self._remedies = remedies
        safeops.disable()
        framework, kind = self._job.framework, catalog.device_type(str(self._device))
        paths = [self._folder / f"trial-{op}.toml" for op in remedies]
        for path, (op, remedy) in zip(paths, remedies.items()):
            requires = patch_files.requirements(self._pins, op)
            path.write_text(patch_files.text(framework, kind, op, remedy, "A trial", requires), encoding="utf-8")
        if paths:
            with self._step("enabling safeops"):
                safeops.enable(patches=paths, devices=kind, disable=[patch.name for patch in patches.load()])

    def _try(self, case: Case, kind: str) -> tuple[Result, bool]:
        """The result, and whether the device is still usable."""
        state.history = History()
        try:
            difference = cases.run(self.kit, case)
            self.kit.backend.synchronize(kind)
        except Exception as error:
            if is_out_of_memory(error):
                self._end(failed=f"ran out of memory, so free the device and try again: {_described(error)}")
            try:
                self._round_trip(kind)
                usable = True
            except Exception:
                usable = False
            return Result(self._status(case, error, usable), _described(error)), usable
        settings = {event._setting for event in safeops.events()}
        # With any remedy in force, safeops would hide a missing kernel by itself.
        if any(setting.startswith("SAFEOPS_FALLBACK=") for setting in settings):
            return Result("missing" if case.variant.has_usual_dtypes else "unsupported", "it has no kernel"), True
        remedied = [op for op in self._remedies if f"SAFEOPS_DISABLE=trial-{op}" in settings]
        return Result("ok", "", remedied) if difference is None else Result("wrong", difference), True

    def _status(self, case: Case, error: Exception, usable: bool) -> str:
        is_about_dtypes = isinstance(error, TypeError) or _ABOUT_DTYPES.search(str(error)) is not None
        if not case.variant.has_usual_dtypes and (usable or is_about_dtypes):
            return "unsupported"
        if not usable:
            return "died"
        return (
            "missing" if self.kit.backend.is_missing_kernel(error) else "unsupported" if is_about_dtypes else "refused"
        )


@contextlib.contextmanager
def _limit(seconds: float) -> Iterator[None]:
    """End the process if this takes too long. The watchdog needs no lock that a hung kernel could hold."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _import(module: str) -> None:
    """As a script in the working directory would, or the file itself if it is named by its path."""
    path = Path(module).absolute()
    spec = importlib.util.spec_from_file_location(path.stem, path) if module.endswith(".py") else None
    sys.path.insert(0, str(path.parent) if spec else os.getcwd())
    if spec is None or spec.loader is None:
        importlib.import_module(module)
        return
    loaded = importlib.util.module_from_spec(spec)
    # What it registers may last only as long as it does. A file called `random.py` must not replace that module.
    sys.modules[str(path) if path.stem in sys.modules else path.stem] = loaded
    spec.loader.exec_module(loaded)
