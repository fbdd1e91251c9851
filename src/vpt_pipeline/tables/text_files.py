"""Encoding detection, and decoding of text files and standard input into lines."""

import codecs
import re
from collections.abc import Generator, Iterator
from functools import partial
from io import BufferedIOBase
from pathlib import Path

import chardet

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.limits import MAX_CELL_LENGTH

# The encodings that Excel and Notepad write. With all of chardet's enabled, a quarter of short cp1252 files fail.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be gb18030 big5hkscs cp932 cp949 cp1251 cp1252".split()  # noqa: SIM905
_BLOCK_BYTES = 2**16
_REMEDY = "Check that the file is complete and has the correct suffix, then pass --encoding or save it as UTF-8."

# The decoder runs a block ahead of the lines. Marking invalid bytes lets the error name the line that has them.
_INVALID_BYTES_MARKER = "\udfff"
_MARK_INVALID_BYTES = "vpt_mark"
codecs.register_error(_MARK_INVALID_BYTES, lambda error: (_INVALID_BYTES_MARKER, error.end))


def detect_encoding(path: Path) -> str:
    """Return the encoding of the file at `path`. Raise VptError if it is binary."""
    if encoding := chardet.detect(_read_encoding_sample(path), include_encodings=_ENCODINGS)["encoding"]:
        return encoding
    raise VptError(f"{path} is not a text file. {_REMEDY}")


def read_lines(path: Path, encoding: str, max_length: int | None = MAX_CELL_LENGTH) -> Generator[str]:
    """Yield the file's lines with their terminators. Only CR and LF end a line; U+2028 and similar do not."""
    _check_encoding(encoding)
    try:
        with path.open(encoding=encoding, errors=_MARK_INVALID_BYTES, newline="") as stream:
            lines = iter(partial(stream.readline, max_length + 1), "") if max_length else stream
            for line_number, line in enumerate(lines, 1):
                if max_length and len(line) > max_length:
                    raise VptError(
                        f"{path}, line {line_number} exceeds the limit of {max_length:,} characters. Shorten it."
                    )
                # Fixed-width exports pad cells with NULs, but a line of only NULs indicates an interrupted write.
                if _INVALID_BYTES_MARKER in line or not (line := line.replace("\0", "")):
                    raise VptError(f"{path}, line {line_number}: some bytes are not {encoding} text. {_REMEDY}")
                yield line.removeprefix("\ufeff") if line_number == 1 else line
    except UnicodeError as error:  # a missing byte-order mark
        raise VptError(f"{path} is not {encoding} text ({error}). {_REMEDY}") from None


def read_piped_texts(stream: BufferedIOBase, encoding: str | None) -> Iterator[list[str]]:
    """Yield the complete lines of each read from `stream`, without waiting for more input.

    A pipe cannot be sampled for encoding detection, so `encoding` defaults to UTF-8.
    """
    _check_encoding(encoding or "utf-8")
    decoder = codecs.getincrementaldecoder(encoding or "utf-8-sig")()
    partial_line = ""
    while True:
        block = stream.read1(_BLOCK_BYTES)
        try:
            *lines, partial_line = (partial_line + decoder.decode(block, final=not block)).split("\n")
        except UnicodeError:
            raise VptError(f"Standard input is not {encoding or 'UTF-8'} text. Pass its --encoding.") from None
        if len(partial_line) > MAX_CELL_LENGTH:
            raise VptError(
                f"A line of standard input exceeds the limit of {MAX_CELL_LENGTH:,} characters. Pass one text per line."
            )
        if not block and partial_line:
            lines.append(partial_line)
        if lines:
            yield [line.removesuffix("\r") for line in lines]
        if not block:
            return


def _read_encoding_sample(path: Path) -> bytes:
    """Return the first distinct non-ASCII cells. With the ASCII ones, English texts would outweigh Chinese labels."""
    with path.open("rb") as stream:
        blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample += stream.read(_BLOCK_BYTES)
    if b"\0" in sample:  # UTF-16, which cannot be split at single bytes
        return sample
    return b"\n".join(dict.fromkeys(cell for cell in re.split(rb"[,;\t\r\n]", sample) if not cell.isascii()))


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)  # unlike codecs.lookup, this also rejects binary codecs
    except LookupError:
        raise VptError(f"Unknown text encoding {encoding!r}. Try utf-8, gb18030, big5 or cp1252.") from None
