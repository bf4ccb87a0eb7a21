"""Read a dump, which may come from anyone: every size is checked before use, and every text made inert."""

from __future__ import annotations

import errno
import functools
import io
import json
import math
import os
import stat
import warnings
import zipfile
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from safeops._core.checks import violations
from safeops._core.checks.messages import Layer, Site
from safeops._core.checks.rules import KINDS, Number, Rule
from safeops._core.checks.violations import Violation
from safeops._core.evidence import dumps, stored
from safeops._core.evidence.arguments import MOST_ARGUMENTS
from safeops._core.runtime.location import Line, Location
from safeops._core.terminal import inert

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ZIP_MARK = b"PK\3\4"
_MOST_MEMBERS = 1500
_MOST_HEADER_BYTES = 2**10 + 10  # of an array, with its mark and version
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


class _Rationed(io.BufferedReader):
    """`zipfile` parses a directory of any length, which it takes in one read. Arrays are read in small parts."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > dumps.MOST_MANIFEST_BYTES:
            raise _damaged("it lists too many members, or too large a one")
        return super().read(size)


def read(path: str) -> Dump:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise RefusedError("is a folder; name one dump in it" if os.path.isdir(path) else "is not a plain file")
        with _Rationed(io.FileIO(path)) as file:
            _check_outline(file)
            with np.load(file, allow_pickle=False) as archive:
                return _dump(archive)
    except OSError as error:
        if error.errno == errno.EINVAL:  # `zipfile` in Python 3.9 seeks to an offset even if that is negative
            raise _damaged("its archive is corrupt") from None
        raise RefusedError(f"cannot be read: {error.strerror}") from None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        raise _damaged("its archive is corrupt") from None


def _damaged(what: str) -> RefusedError:
    return RefusedError(f"is damaged: {what}")


def _check_outline(file: _Rationed) -> None:
    size = os.fstat(file.fileno()).st_size
    if size > dumps.MOST_BYTES:
        raise RefusedError(f"is too large: {size:,} bytes, where a dump has at most {dumps.MOST_BYTES // 2**20} MiB")
    # `numpy.load` would take a lone array too, and allocate it at once.
    if not size or not _ZIP_MARK.startswith(file.read(len(_ZIP_MARK))):
        raise RefusedError("is not a safeops dump" if size else "is empty")
    if not zipfile.is_zipfile(file):
        raise RefusedError("is truncated")
    with zipfile.ZipFile(file) as archive:  # NumPy 1.19 prints a traceback after an archive that it could not open
        _check_members(archive.infolist())
    file.seek(0)


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    if dumps.MANIFEST not in (member.filename for member in members):
        raise RefusedError("is not a safeops dump")
    if len(members) > _MOST_MEMBERS:
        raise _damaged("it lists too many members")
    if any(member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1 for member in members):
        raise RefusedError("is compressed or encrypted, which a dump never is")
    if sum(max(member.file_size, member.compress_size) for member in members) > dumps.MOST_BYTES:  # they can overlap
        raise _damaged("its members are larger than a dump can be")
    if not all(0 <= member.header_offset < dumps.MOST_BYTES for member in members):
        raise _damaged("a member starts outside the file")


def _dump(archive: Any) -> Dump:
    """From what `numpy.load` returned. Only the arrays that this release knows of are loaded, each of them once."""
    manifest, array = _manifest(archive.zip), functools.cache(functools.partial(_array, archive))
    values, shape, start = array(dumps.VALUES), manifest.shape(), manifest.optional("start", manifest.whole)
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
        [_input(_Table(entry, "inputs"), array) for entry in inputs],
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
        return inert(self.get(name, str)[:_LONGEST_TEXT])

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


def _array(archive: Any, name: str) -> NDArray[Any] | None:
    member = f"{name}.npy"
    if member not in archive.zip.namelist():
        return None
    with archive.zip.open(member) as stream:
        header = io.BytesIO(stream.read(_MOST_HEADER_BYTES))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # they quote the header
            # NumPy allocates whatever size a header claims, so the claim is compared with the member's size first.
            version = np.lib.format.read_magic(header)
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
            fits = math.prod(shape) * dtype.itemsize == archive.zip.getinfo(member).file_size - header.tell()
            is_plain = dtype.kind in "biuf" and dtype.itemsize <= 8 and len(shape) <= _MOST_DIMS
            if version != (1, 0) or not fits or not is_plain or min(shape, default=0) < 0:
                raise ValueError
            return archive[member]
    except zipfile.BadZipFile:
        raise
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


def _input(entry: _Table, array: Callable[[str], NDArray[Any] | None]) -> Input:
    name = entry.optional("array", entry.text)
    values = None if name is None else array(name)
    if name is not None and values is None:
        raise _damaged("the values of an input are missing")
    return Input(entry.text("name"), entry.text("text"), entry.optional("shape", entry.shape), values)
