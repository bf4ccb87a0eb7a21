"""The file through which the probe's children report, and from which each learns what the earlier ones found."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        path.touch()

    def write(self, **record: Any) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def news(self) -> list[dict[str, Any]]:
        """The whole records that this reader has not yet seen."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(map(len, lines)) + len(lines)
        return list(map(json.loads, lines))
