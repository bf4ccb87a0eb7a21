"""What one set of settings, with its patch files, asks for."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import os
from collections.abc import Collection, Sequence
from typing import Callable, NamedTuple

from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops._core.policy import chips, devices, patches
from safeops._core.runtime.modes import MODES
from safeops._core.settings import Settings


class Remedy(NamedTuple):
    kind: str  # "rewrite", "cpu" or "hold"
    cause: str  # who asked, worded to follow "because of"
    undo: str  # the setting that turns it off
    when: str | None = None  # the patch's condition on each call


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.mode = MODES[settings.mode]
        self.traces = self.mode.guards and settings.trace == "nan"
        self.reads_gradients = self.traces or (self.mode.guards and settings.gradients == "finite")
        self.stops_steps = self.mode.waits or self.reads_gradients
        """Whether each optimizer step must first be admitted."""
        self.patches = patches.load(settings.patches) if self.mode.guards else ()
        self._patch_names = {patch.name for patch in self.patches}
        self.awaited = self._unknown_names() if self.mode.guards else []
        """The names in `disable` that may yet be declared."""
        self.outlasts_scope = bool(settings.fallback or settings.patches or settings.report or settings.dump) or (
            self.mode.votes or self.mode.watches
        )
        """Whether it asks for anything, beyond the built-in patches, that matters once its scope has ended."""
        self.is_passing = False
        """It is a scope's with a report or dump of its own, and is forgotten once nothing refers to it."""
        self.lasting_settings = dataclasses.replace(settings, report=None, dump=None)

    def _unknown_names(self) -> list[str]:
        """The variable is read before the program's own code is, so it may name what `safeops.checked` will declare.

        A name that looks like a slip for a known one is refused, unless it has its module in front.
        """
        in_patches = (
            op.lower() for patch in self.patches if isinstance(patch, patches.ChecksPatch) for op in patch.ops
        )
        allowed = (*catalog.OPS, catalog.COMPILED, *sorted(self._patch_names), *in_patches, *catalog.declared_names())
        unknown = sorted(name for name in self.settings.disable.difference(allowed) if "::" not in name)
        variable = os.environ.get("SAFEOPS_DISABLE", "").lower()
        for name in unknown:
            nearest = difflib.get_close_matches(name, allowed, n=1, cutoff=0.8)
            is_slip = nearest and abs(len(nearest[0]) - len(name)) < 2
            if "." not in name and (is_slip or name not in variable):
                try:
                    catalog.choice(name, dict.fromkeys(allowed), "disable (SAFEOPS_DISABLE)")
                except ConfigError as error:
                    raise ConfigError(f"{error} For a function that is declared later, write MODULE.{name}.") from None
        return unknown

    def lasting(self) -> Policy:
        """The same, without the places for evidence."""
        policy = copy.copy(self)
        policy.settings, policy.is_passing = self.lasting_settings, False
        return policy

    def doubts(self) -> list[str]:
        """A sentence for each device name, in the settings or in a patch, that seems to match nothing."""
        named = [(name, "devices (SAFEOPS_DEVICES)") for name in sorted(self.settings.devices)]
        named += [(name, f"the patch {patch.name}") for patch in self.patches for name in patch.devices]
        return [doubt for name, source in named if (doubt := devices.doubt(name, source))]

    def guards_device(self, device: str) -> bool:
        chosen = self.settings.devices
        return device in chosen if chosen else device not in catalog.UNREADABLE_DEVICES

    def disables(self, names: Collection[str]) -> bool:
        """What a patch declared stays in place for the whole process, but applies only where that patch does."""
        sources = {catalog.PATCH_OF[name] for name in names if name in catalog.PATCH_OF}
        is_named = not self.settings.disable.isdisjoint((*names, *sources))
        return not self.mode.guards or is_named or not sources <= self._patch_names

    def remedy(
        self, framework: str, names: Collection[str], device: str, find_chips: Callable[[], Sequence[str]] = tuple
    ) -> Remedy | None:
        """The remedy for an op that goes by any of `names`. Settings beat patches, and earlier patches later ones.

        `find_chips` is called only if a patch names chips. One that cannot be identified gets the remedy.
        """
        if self.disables(names) or not self.guards_device(device):
            return None
        if not self.settings.fallback.isdisjoint(names):
            return Remedy("cpu", "the fallback setting", "SAFEOPS_FALLBACK")
        for patch in self.patches:
            fits = patch.framework == framework and device in patch.devices
            applies = fits and any(op in names for op in patch.ops) and self.why_skipped(patch) is None
            if applies and (not patch.chips or chips.may_match(find_chips(), patch.chips)):
                return Remedy(patch.remedy, f"the patch {patch.name}", f"SAFEOPS_DISABLE={patch.name}", patch.when)
        return None

    def why_skipped(self, patch: patches.Patch) -> str | None:
        if self.disables([patch.name]) or all(self.disables((op.lower(), *catalog.names_of(op))) for op in patch.ops):
            return "turned off by SAFEOPS_DISABLE"
        if patch.devices and not any(map(self.guards_device, patch.devices)):
            return f"SAFEOPS_DEVICES leaves out {', '.join(patch.devices)}"
        return patch.unmet

    def remedied_ops(self, framework: str) -> set[str]:
        """Every op for which a setting or a patch asks for a remedy, on any device."""
        remedies = (patch for patch in self.patches if patch.framework == framework and patch.devices)
        active = (patch for patch in remedies if not self.why_skipped(patch))
        return {*self.settings.fallback, *(op for patch in active for op in patch.ops)}
