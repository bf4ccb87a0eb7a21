"""Save a refused call as a dump: an `.npz` file with a JSON manifest. docs/evidence.md gives the format."""

from __future__ import annotations

import contextlib
import os
from typing import IO, TYPE_CHECKING, Any

from safeops._core.checks.messages import Site
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError
from safeops._core.evidence import console, ranks, stored
from safeops._core.evidence.arguments import MOST_ARGUMENTS, Argument, Inputs
from safeops._core.runtime import nesting
from safeops._core.runtime.location import Line

if TYPE_CHECKING:
    from numpy.typing import NDArray

FORMAT = 1
MANIFEST = "manifest.json"
VALUES = "values"
MOST_BYTES = 64 * 2**20
MOST_MANIFEST_BYTES = 2**20
MOST_DUMPS = 20
MOST_IGNORED = 256  # each costs a pass over the values
_ARRAY_BYTES = MOST_BYTES - 2 * MOST_MANIFEST_BYTES  # which leaves as much again for headers
_MOST_SAMPLES = 1024
_EXCERPT = 2**20  # values, from the first offender on, of a checked tensor that is too large


def save(folder: str, site: Site, violation: Violation, error: BadInputError, inputs: Inputs) -> str | None:
    """The new dump's path. Whatever goes wrong here only warns: the user must still get the error itself."""
    try:
        os.makedirs(folder, exist_ok=True)
        for number in range(1, MOST_DUMPS + 1):
            path = os.path.join(folder, f"dump-{number:02}.npz")
            draft = os.path.join(folder, f".dump-{number:02}.part")
            if _claim(path, draft):
                _publish(path, draft, site, violation, error, inputs)
                return path
        problem = f"it holds {MOST_DUMPS} already; remove some to make room"
    except Exception as failure:
        problem = console.reason(failure)
    console.trouble(folder, f"safeops cannot save a dump in {folder} ({problem}). The run goes on.")
    return None


def _claim(path: str, draft: str) -> bool:
    """Whoever creates a number's draft owns that number, so ranks that share the folder share the cap."""
    if os.path.lexists(path):
        return False
    try:
        open(draft, "xb").close()
    except FileExistsError:
        return False
    if os.path.lexists(path):  # its last owner finished in between
        os.remove(draft)
        return False
    return True


def _publish(path: str, draft: str, site: Site, violation: Violation, error: BadInputError, inputs: Inputs) -> None:
    try:
        with nesting.unguarded():
            manifest, arrays = _contents(site, violation, error, inputs)
        with open(draft, "wb") as file:
            _write(file, manifest, arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise


def _write(file: IO[bytes], manifest: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    import zipfile

    import numpy as np

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), stored.encode(manifest))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)


def _contents(
    site: Site, violation: Violation, error: BadInputError, inputs: Inputs
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    values, start = _checked_values(violation, inputs.checked)
    arrays, room = {VALUES: values}, _ARRAY_BYTES - values.nbytes
    is_whole = start is None and inputs.checked is not None and values.shape == inputs.checked.shape
    names = {id(inputs.checked.tensor): VALUES} if inputs.checked and is_whole else {}
    # Listed as an input too, so that any release's `replay` shows them.
    samples = [Argument("samples", f"dataset indices {list(error.samples[:_MOST_SAMPLES])}")] if error.samples else []
    listed = [*inputs.arguments, *samples, *inputs.batch][:MOST_ARGUMENTS]
    own = len(inputs.arguments)  # the call's own come first to the room
    for position, argument in sorted(enumerate(listed), key=lambda entry: (entry[0] >= own, entry[1].size)):
        array = _on_host(argument) if id(argument.tensor) not in names and argument.size <= room else None
        if array is not None and array.nbytes <= room:
            names[id(argument.tensor)] = f"input_{position}"
            arrays[f"input_{position}"] = array
            room -= array.nbytes
    manifest = {
        "format": FORMAT,
        **ranks.stamp(),
        "op": site.op,
        "device": site.device,
        "where": _line(site.location.user),
        "library": site.location.library and _line(site.location.library),
        "layer": site.layer and site.layer._asdict(),
        "message": str(error),
        "samples": error.samples[:_MOST_SAMPLES],
        "rule": violation.rule._asdict(),
        "shape": list(violation.shape),
        "offenders": violation.offenders,
        "largest": violation.largest,
        "start": start,
        "inputs": [
            {"name": item.name, "text": item.text, "shape": item.shape, "array": names.get(id(item.tensor))}
            for item in listed
        ],
    }
    return manifest, arrays


def _checked_values(violation: Violation, checked: Argument | None) -> tuple[NDArray[Any], int | None]:
    """All of them and None, or an excerpt and the row-major offset at which it starts."""
    import numpy as np

    values = _on_host(checked) if checked else None
    if values is None:  # a deferred check with no copy: the device's record still names the first offender
        return np.array([violation.value]), violation.offset
    values = violation.rule.tested(values)
    if values.nbytes > _ARRAY_BYTES:
        return values.flat[violation.offset : violation.offset + _EXCERPT], violation.offset
    return values, None


def _on_host(argument: Argument) -> NDArray[Any] | None:
    if argument.tensor is None or argument.backend is None:
        return None
    try:
        array = argument.backend.to_numpy(argument.tensor)
    except Exception:  # one unreadable tensor must not cost the others
        return None
    if array.dtype.kind not in "biuf":
        return None
    return array if array.itemsize <= 8 else array.astype("float64")  # a long double differs between machines


def _line(line: Line) -> dict[str, Any]:
    return {"file": str(line).rpartition(":")[0], "line": line.number}
