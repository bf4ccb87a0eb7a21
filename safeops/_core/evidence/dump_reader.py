"""Read a dump, which may come from anyone: every size is checked before use, and every text made printable."""

from __future__ import annotations

import io
import json
import math
import os
import stat
import struct
import warnings
import zipfile
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safeops._core.checks import violations
from safeops._core.checks.messages import Layer, Site
from safeops._core.checks.rules import KINDS, Number, Rule
from safeops._core.checks.violations import Violation
from safeops._core.evidence import dumps, stored
from safeops._core.evidence.arguments import MOST_ARGUMENTS
from safeops._core.runtime.location import Line, Location

if TYPE_CHECKING:
    from numpy.typing import NDArray

_END_RECORD = struct.Struct("<4s16x4s8xI6x")  # a zip64 locator's place, then the end record's mark and directory size
_MOST_DIRECTORY_BYTES = 2**16
_MOST_HEADER_BYTES = 2**10
_MOST_DIMS = 32  # as in NumPy 1
_LONGEST_TEXT = 4000


class RefusedError(Exception):
    """Why a file is not read, worded to follow its name."""


class Input(NamedTuple):
    name: str
    text: str
    shape: tuple[int, ...] | None
    array: NDArray[Any] | None


class Dump(NamedTuple):
    time: str
    host: str
    rank: int
    step: int
    site: Site
    rule: Rule
    shape: tuple[int, ...]
    offenders: int
    values: NDArray[Any]
    start: int | None  # where `values` begin, if they are an excerpt
    inputs: list[Input]
    largest: Number | None  # of the offenders, if that is known

    def recheck(self) -> Violation | None:
        """Apply the rule to the stored values."""
        violation = violations.find(self.rule, self.values)
        if violation is None or self.start is None:
            return violation
        offset = self.start + violation.offset
        return violation._replace(shape=self.shape, offset=offset, offenders=self.offenders, largest=self.largest)


def read(path: str) -> Dump:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise RefusedError("is a folder; name one dump in it" if os.path.isdir(path) else "is not a plain file")
        with open(path, "rb") as file:
            _check_outline(file)
            with zipfile.ZipFile(file) as archive:
                return _dump(archive)
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}") from None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError):
        raise _damaged("its archive is corrupt") from None


def _damaged(what: str) -> RefusedError:
    return RefusedError(f"is damaged: {what}")


def _check_outline(file: IO[bytes]) -> None:
    """Refuse what `zipfile` would be slow on: it parses a directory of any length before it can be asked."""
    size = os.fstat(file.fileno()).st_size
    if size > dumps.MOST_BYTES:
        raise RefusedError(f"is too large: {size:,} bytes, where a dump has at most {dumps.MOST_BYTES // 2**20} MiB")
    opening = file.read(30 + len(dumps.MANIFEST))  # the first member's header, then its name
    if not size or not opening.startswith(b"PK\3\4"[:size]) or not dumps.MANIFEST.encode().startswith(opening[30:]):
        raise RefusedError("is not a safeops dump" if size else "is empty")
    file.seek(max(size - _END_RECORD.size, 0))
    locator, mark, directory = _END_RECORD.unpack(file.read().rjust(_END_RECORD.size))
    if mark != b"PK\5\6":
        raise RefusedError("is truncated")
    if locator == b"PK\6\7" or directory > _MOST_DIRECTORY_BYTES:
        raise _damaged("it lists too many members")
    if directory > size - _END_RECORD.size:
        raise _damaged("its directory is larger than the file")


def _dump(archive: zipfile.ZipFile) -> Dump:
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1 for member in members):
        raise RefusedError("is compressed or encrypted, which a dump never is")
    if sum(max(member.file_size, member.compress_size) for member in members) > dumps.MOST_BYTES:  # they can overlap
        raise _damaged("its members are larger than a dump can be")
    if not all(0 <= member.header_offset < dumps.MOST_BYTES for member in members):
        raise _damaged("a member starts outside the file")
    manifest = _manifest(archive)
    arrays = {name[:-4]: _array(archive.read(name)) for name in set(archive.namelist()) if name.endswith(".npy")}
    values, shape, start = arrays.get(dumps.VALUES), manifest.shape(), manifest.optional("start", manifest.whole)
    rule = _rule(manifest.table("rule"))
    if values is None:
        raise _damaged("the checked values are missing")
    fits = values.shape == shape if start is None else 0 <= start <= math.prod(shape) - values.size
    if not fits or (rule.kind == "offset_step" and not shape):
        raise _damaged("the checked values do not have the stated shape")
    inputs = manifest.get("inputs", list)
    if len(inputs) > MOST_ARGUMENTS:
        raise _damaged(f"it lists more than {MOST_ARGUMENTS} inputs")
    return Dump(
        manifest.text("time"),
        manifest.text("host"),
        manifest.whole("rank"),
        manifest.whole("step"),
        _site(manifest),
        rule,
        shape,
        manifest.whole("offenders"),
        values,
        start,
        [_input(_Table(entry, "inputs"), arrays) for entry in inputs],
        manifest.optional("largest", manifest.number),
    )


class _Table:
    """A JSON object whose fields are checked as they are read. Unknown fields are left for later releases."""

    def __init__(self, fields: Any, name: str) -> None:
        if not isinstance(fields, dict):
            raise _invalid(name)
        self._fields = fields

    def get(self, name: str, *types: type) -> Any:
        if type(self._fields.get(name)) not in types:
            raise _invalid(name)
        return self._fields[name]

    def optional(self, name: str, read: Any) -> Any:
        return None if self._fields.get(name) is None else read(name)

    def table(self, name: str) -> _Table:
        return _Table(self._fields.get(name), name)

    def text(self, name: str) -> str:
        return "".join(letter if letter.isprintable() else "?" for letter in self.get(name, str)[:_LONGEST_TEXT])

    def whole(self, name: str) -> int:
        return int(_number(self.get(name, int), name))

    def number(self, name: str) -> Number:
        return _number(self._fields.get(name), name)

    def shape(self, name: str = "shape") -> tuple[int, ...]:
        sizes = self.get(name, list)
        if len(sizes) > 2 * _MOST_DIMS or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
            raise _invalid(name)
        return tuple(sizes)


def _invalid(name: str) -> RefusedError:
    return _damaged(f"its manifest has no valid {name!r}")


def _number(value: Any, name: str) -> Number:
    if type(value) is float or value in stored.NOT_FINITE:
        return float(value)
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    raise _invalid(name)


def _manifest(archive: zipfile.ZipFile) -> _Table:
    if dumps.MANIFEST not in archive.namelist():
        raise _damaged("its manifest is missing")
    if archive.getinfo(dumps.MANIFEST).file_size > dumps.MOST_MANIFEST_BYTES:
        raise _damaged("its manifest is too large")
    try:
        # Converting a number of a million digits takes seconds, so it is cut to one that is still out of range.
        fields = json.loads(archive.read(dumps.MANIFEST), parse_int=lambda digits: int(digits[:30]))
    except (ValueError, RecursionError):
        raise _damaged("its manifest is not JSON") from None
    manifest = _Table(fields, "format")
    version = manifest.whole("format")
    if version > dumps.FORMAT:
        raise RefusedError(f"has format {version}, and this release reads up to {dumps.FORMAT}; upgrade safeops")
    if version < 1:
        raise _invalid("format")
    return manifest


def _array(content: bytes) -> NDArray[Any]:
    """`numpy.load` would allocate whatever size the header claims."""
    stream = io.BytesIO(content)
    try:
        if np.lib.format.read_magic(stream) != (1, 0) or int.from_bytes(content[8:10], "little") > _MOST_HEADER_BYTES:
            raise ValueError
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # they quote the header
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or len(shape) > _MOST_DIMS or min(shape, default=0) < 0:
            raise ValueError
        return np.frombuffer(content[stream.tell() :], dtype).reshape(shape, order="F" if fortran else "C")
    except Exception:  # the header is Python source, and its parser raises errors of many types
        raise _damaged("one of its arrays is not a plain array of numbers") from None


def _rule(rule: _Table) -> Rule:
    kind, ignore = rule.text("kind"), rule.get("ignore", list)
    if kind not in KINDS:
        raise RefusedError(f"has a rule, {kind[:40]!r}, that this release does not know; upgrade safeops")
    if len(ignore) > dumps.MOST_IGNORED:
        raise _invalid("ignore")
    return Rule(
        kind,
        rule.text("argument"),
        rule.number("low"),
        rule.number("high"),
        tuple(_number(value, "ignore") for value in ignore),
        rule.optional("dim", rule.whole),
        rule.optional("column", rule.whole),
        rule.optional("text", rule.text) or "",
    )


def _site(manifest: _Table) -> Site:
    def line(name: str) -> Line:
        return Line(manifest.table(name).text("file"), manifest.table(name).whole("line"))

    def layer(name: str) -> Layer:
        table = manifest.table(name)
        return Layer(table.optional("path", table.text), table.text("type"))

    location = Location(line("where"), manifest.optional("library", line))
    return Site(manifest.text("op"), manifest.text("device"), location, manifest.optional("layer", layer))


def _input(entry: _Table, arrays: dict[str, NDArray[Any]]) -> Input:
    array = entry.optional("array", entry.text)
    if array is not None and array not in arrays:
        raise _damaged("the values of an input are missing")
    return Input(entry.text("name"), entry.text("text"), entry.optional("shape", entry.shape), arrays.get(array))
