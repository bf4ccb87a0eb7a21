"""A check that a compiler's graph carries. It travels as text, since a cached graph is never traced again."""

from __future__ import annotations

from typing import NamedTuple

from safeops._core.checks.messages import Layer, Site
from safeops._core.checks.rules import ELEMENT, Rule
from safeops._core.runtime.anchors import Anchor, line_of
from safeops._core.runtime.location import Line, Location


class Point(NamedTuple):
    op: str
    rule: Rule
    sized: bool = False  # the ends of the range are arguments of each call, and `rule` has only the sign of its start
    blames: str = ELEMENT
    plain: bool = False  # a range of integers on the argument itself, which the native gate can check
    backward: bool = False
    pooled: bool = False  # the compiler will capture it, and refuses any tensor of ours that outlives a warm-up run
    options: str | None = None  # those of the decorator that it is under, as JSON
    user: Line | Anchor | None = None
    library: Line | None = None
    layer: Layer | None = None

    def site(self, device: str, caller: Location) -> Site:
        """If all that was compiled is a library's, the user's line is the one that called it."""
        location = Location(line_of(self.user) or caller.user, self.library)
        return Site(self.op, device, location, self.layer, compiled=True)

    def text(self) -> str:
        import json

        return json.dumps(self)


def parsed(text: str) -> Point:
    import json

    point = Point(*json.loads(text))
    rule = Rule(*point.rule)
    user = point.user and (Anchor if len(point.user) == len(Anchor._fields) else Line)(*point.user)
    library = point.library and Line(*point.library)
    layer = point.layer and Layer(*point.layer)
    return point._replace(rule=rule._replace(ignore=tuple(rule.ignore)), user=user, library=library, layer=layer)
