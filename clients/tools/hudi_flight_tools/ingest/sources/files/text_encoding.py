"""Reads a text file as blocks of UTF-8, whatever encoding it was saved in.

`--encoding` names the encoding. Without it, chardet chooses among UTF-8, UTF-16, UTF-32 and cp1252.
Decoding is strict, and the choice is never revised: a byte that does not fit is an error.
"""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import InputFile

MAX_RECORD_BYTES = 64 << 20
"""The limit on one row of CSV or one JSON object."""

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SAMPLE_BYTES = 1 << 16
_PASS_ENCODING = "pass --encoding, such as cp1252, cp1250, cp1251, mac-roman, shift-jis or gbk"

# Nearly any bytes decode as cp1252, so strict decoding cannot show that guess to be wrong, and a
# table has too few words for a detector to tell code pages apart. These bytes refuse the guess.
_NOT_WESTERN_TEXT = re.compile(
    rb"""[\x80-\xff](?:
        (?<=[\x81-\x83\x88\x8d\x8f\x90\x98\x9d])                 # unassigned, or hardly ever used
      | (?<!\xa0)[\x80-\xff]{3}                                  # a run, as in Cyrillic or Chinese
      | (?<=[\xc2-\xdf])[\x80-\xbf] | (?<=[\xe0-\xef])[\x80-\xbf]{2}  # a character of UTF-8
      | (?<=[a-z][\x8a\x8c\x8e\x9f\xa5\xb9])                     # a capital after a small letter
      | (?<=[A-Za-z][\x80\x84\x86\x87\x89\x9a\xa1-\xa4\xa7\xaf\xb1\xb3\xb6\xbc-\xbf\xf7])
        [a-z\xe0-\xff]                                           # a symbol inside a word
    )""",
    re.VERBOSE,
)


def read_text_blocks(file: InputFile, options: FileOptions) -> Iterator[bytes]:
    """Yield blocks of UTF-8. None is empty or splits a character or CRLF. The last ends a line."""
    blocks = _recode(file, options)
    pending = next(filter(None, blocks), b"").removeprefix(codecs.BOM_UTF8)
    for block in blocks:
        if not block or pending.endswith(b"\r"):
            pending += block
            continue
        if pending:
            yield pending
        pending = block
    if pending:
        yield pending if pending.endswith((b"\n", b"\r")) else pending + b"\n"


def count_lines(data: bytes) -> int:
    """Count the line ends, which may be LF, CRLF or CR."""
    view = np.frombuffer(data, np.uint8)
    ends = view == ord("\n")
    if b"\r" in data:
        returns = view == ord("\r")
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return int(np.count_nonzero(ends))


def _recode(file: InputFile, options: FileOptions) -> Iterator[bytes]:
    """Yield the file as UTF-8. Plain ASCII passes as it is, so detection waits for other bytes."""
    blocks = file.read_blocks(options.block_bytes)
    encoding, line = options.encoding, 1
    file.detected["encoding"] = encoding or "utf-8"
    if encoding is None:
        for block in blocks:
            if not block.isascii() or b"\0" in block:  # UTF-16 and UTF-32 have zero bytes
                break
            yield block
            line += count_lines(block)
        else:
            return
        block += next(blocks, b"")  # its first such character may lie across the block's end
        encoding = file.detected["encoding"] = _detect_encoding(block)
        blocks = chain([block], blocks)

    is_guessed_cp1252 = options.encoding is None and encoding == "cp1252"
    decoder = codecs.getincrementaldecoder(encoding)()
    for block in chain(blocks, [b""]):
        if line == 1 and block.startswith(_BYTE_ORDER_MARKS) and not encoding.startswith("utf"):
            problem = f"it starts with a byte order mark, so it is not {encoding}"
            raise LoadError(f"{file.name}: {problem}; leave out --encoding")
        if is_guessed_cp1252:
            _check_cp1252_guess(file, block, line)
        text = _decode_block(file, block, line, decoder, encoding)
        yield text
        line += count_lines(text)


def _detect_encoding(block: bytes) -> str:
    """Ask chardet about the first line that is not plain ASCII, and the text around it.

    With more, one stray byte further on would make a file in UTF-8 look like cp1252.
    """
    import chardet  # slow to import, and most files are ASCII

    first = int((np.frombuffer(block, np.int8) <= 0).argmax())
    end = block.find(b"\n", first) + 1 if b"\0" not in block else 0  # UTF-16 has other line ends
    sample = block[first - first % 1024 : end or None][:_SAMPLE_BYTES]
    found = chardet.detect(
        sample, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None
    )
    return (found["encoding"] or "utf-8").removesuffix("-sig")


def _check_cp1252_guess(file: InputFile, block: bytes, line: int) -> None:
    """Refuse a block that is not Western text, and tell the user of the guess."""
    if block.isascii():
        return
    if found := _NOT_WESTERN_TEXT.search(block):
        place = file.at_line(line + count_lines(block[: found.start()]))
        raise LoadError(
            f"{place}: the file is not UTF-8, nor does it look like cp1252; {_PASS_ENCODING}"
        )
    if "encoding" not in file.notes:
        first = int((np.frombuffer(block, np.int8) < 0).argmax())
        text = (
            f"the byte 0x{block[first]:02X} is not utf-8, so the file is read as cp1252; "
            "--encoding names another"
        )
        file.add_note("encoding", line + count_lines(block[:first]), text)


def _decode_block(
    file: InputFile, block: bytes, line: int, decoder: codecs.IncrementalDecoder, encoding: str
) -> bytes:
    """Decode a block that starts on this line. An empty block stands for the end of the file."""
    if encoding in ("utf-8", "cp1252") and block.isascii() and not decoder.getstate()[0]:
        return block
    try:
        return decoder.decode(block, final=not block).encode()
    except UnicodeDecodeError as error:
        data = bytes(error.object)
        line += count_lines(data[: error.start].decode(encoding, "replace").encode())
        raise LoadError(
            f"{file.at_line(line)}: the byte 0x{data[error.start]:02X} is not {encoding}; "
            f"mend the file, or {_PASS_ENCODING}"
        ) from None
    except UnicodeError as error:
        raise LoadError(f"{file.name}: {error}; {_PASS_ENCODING}") from None
