"""From a text file's bytes to its lines."""

import codecs
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from adjudge.errors import FileError, SettingError, quote

LONGEST_LINE = 2**25  # characters, far past the longest state

_MARK = "adjudge.mark"  # an error handler that, unlike surrogateescape, takes any byte of any encoding
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))

_OTHER_FORMATS = {b"PK\x03\x04": "an .xlsx or zip", b"PAR1": "a .parquet", b"\xd0\xcf\x11\xe0": "an old Excel"}
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# One code page only. Among several, a short table's "£5" is read as the Polish "Ł5", and "Café" as Hebrew.
_ENCODINGS = ("ascii", *_UNICODE, "cp1252")
_BYTES_BEFORE, _BYTES_AFTER = 1024, 16
_EXAMPLES = 3
_NOT_ASCII = re.compile(r"\w{0,12}[^\x00-\x7f][^\r\n]{0,20}")
_RUN = re.compile(r"[^\x00-\x7f]{5,}")  # longer than any Western word's accents, though not than a row of dashes

log = logging.getLogger("adjudge")


def choose_encoding(path: Path, stated: str | None) -> str:
    """Returns the stated encoding, or else chardet's. A guess that is not Unicode is shown to the user."""
    with path.open("rb") as file:
        start = file.read(4)
    kind = _OTHER_FORMATS.get(start)
    if kind:
        raise FileError(f"{path} is really {kind} file; give it that suffix, or save it again as CSV")
    if stated is not None:
        try:
            "".encode(stated)
            b"\n\n\n\n".decode(stated, _MARK)
        except (LookupError, ValueError):
            raise SettingError(f"--encoding {quote(stated)} is unknown; use a name such as cp1251") from None
        return stated
    import chardet  # an extra, which a data frame does not need

    found = chardet.detect(_sample(path), include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
    if encoding not in _UNICODE:
        _announce(path, encoding)
    return encoding


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields the lines with their endings. Only CR and LF end a line, so U+2028 and its like stay inside one."""
    with path.open(encoding=encoding, errors=_MARK, newline="") as file:
        number = 0
        try:
            while line := file.readline(LONGEST_LINE):
                number += 1
                if len(line) == LONGEST_LINE:
                    raise FileError(f"{path}: line {number} has over {LONGEST_LINE:,} characters; remove it")
                yield line.lstrip("\ufeff")  # files that were joined have one in the middle
        except UnicodeError as error:
            raise FileError(f"{path} is not in {encoding}: {error}; check --encoding") from None


def _sample(path: Path) -> bytes:
    """Returns the bytes around the first one outside ASCII. Few follow it, so that a damaged row below fails alone."""
    with path.open("rb") as file:
        first = 0
        while block := file.read(2**20):
            found = re.search(rb"[\x80-\xff]", block)
            if found:
                first = file.tell() - len(block) + found.start()
                break
        first -= first % 4  # the widest code unit
        start = file.seek(max(0, first - _BYTES_BEFORE))
        return file.read(first - start + _BYTES_AFTER)


def _announce(path: Path, encoding: str) -> None:
    """Shows the first text outside ASCII as it is read, and refuses it where it is plainly in another script."""
    found = [each[0] for each in islice(filter(None, map(_NOT_ASCII.search, read_lines(path, encoding))), _EXAMPLES)]
    examples = ", ".join(map(quote, found))
    if any(len(set(run)) > 2 for text in found for run in _RUN.findall(text)):
        problem = f"{path} is neither Unicode nor {encoding}, in which it reads {examples}"
        raise FileError(f"{problem}; save it as UTF-8, or give its --encoding, such as cp1251 or gbk")
    if examples:
        advice = "if that is garbled, give its --encoding, such as cp1250, cp1251 or utf-8"
        log.warning("%s is not Unicode, so it is read as %s: %s; %s", path, encoding, examples, advice)
