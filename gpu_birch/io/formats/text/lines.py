"""Split text into blocks of complete records, so that rows from a pipe are parsed on arrival."""

import json
import re
from collections.abc import Callable, Iterator

from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.reader import Request
from gpu_birch.io.sources.streams import ByteStream

MAX_RECORD_BYTES = 64 << 20
_NO_QUOTES_ADVICE = "--no-quotes reads quotes as text"
_HEAD_BYTES = 256 << 10
_HEAD_LINES = 8
_PEEK_TIMEOUT_SECONDS = 0.5
_TAIL_BYTES = 1 << 12  # Scanning a suffix of this length usually proves that no quoted field is open.


def configure_utf8_decoding(request: Request, stream: ByteStream) -> None:
    """Make `stream` yield UTF-8 without a byte-order mark."""
    # JSON's detection (byte-order mark, else UTF-8) applies to any text that starts with ASCII.
    encoding = request.options.encoding or json.detect_encoding(stream.peek(4, _PEEK_TIMEOUT_SECONDS))
    if encoding not in ("utf-8", "utf-8-sig"):
        stream.transcode_to_utf8(encoding)
    if stream.peek(3) == "\ufeff".encode():
        stream.read(3)


def peek_lines(file: str, stream: ByteStream, is_sufficient: Callable[[bytes], bool]) -> bytes:
    """Return the first complete lines without consuming them. On a slow pipe, wait until `is_sufficient`."""
    size = _HEAD_BYTES
    while True:
        head = stream.peek(size, _PEEK_TIMEOUT_SECONDS)
        if stream.exhausted and len(head) < size:
            return head
        lines = head[: find_end_of_lines(head)]
        if len(head) < size:
            if is_sufficient(lines):
                return lines
        elif len(head) - len(lines) > MAX_RECORD_BYTES:
            raise InputError(f"{file} has a row of over {MAX_RECORD_BYTES >> 20} MiB, the limit for text")
        elif len(lines.splitlines()) >= _HEAD_LINES or size > MAX_RECORD_BYTES:
            return lines
        else:
            size = min(2 * size, MAX_RECORD_BYTES + _HEAD_BYTES)


def find_end_of_lines(data: bytes) -> int:
    """Return the offset after the last complete line. A final CR is ignored: it may start a CRLF."""
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def make_quoted_record_finder(delimiter: str) -> Callable[[bytes], int]:
    """Return a variant of `find_end_of_lines` that skips line breaks inside quoted fields."""
    inside_field = rb"[^\r\n" + re.escape(delimiter.encode()) + rb"]"
    token = rb'[^"\r\n]++|(?<!%s)"(?:[^"]++|"")*+"|(?<=%s)"' % (inside_field, inside_field)
    records = re.compile(rb"(?:(?:%s)*+(?:\r?\n|\r(?=[^\n])))*+" % token)
    # This quote closes a field or is literal (5" disk), and later escaped pairs open no field.
    closing_quote = re.compile(rb'(?<=%s)(?<!")"(?!")(?:[^"]++|"")*+\Z' % inside_field)

    def find_end_of_records(data: bytes) -> int:
        end = find_end_of_lines(data)
        after_quotes = data.rfind(b'"', 0, end) + 1
        if not after_quotes or closing_quote.search(data, max(after_quotes - _TAIL_BYTES, 0), after_quotes):
            return end
        return match.end() if (match := records.match(data)) else 0

    return find_end_of_records


def read_record_blocks(
    request: Request, stream: ByteStream, start: int, find_end: Callable[[bytes], int]
) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of complete records from byte offset `start`, each with its end offset."""
    stream.skip_to_offset(start or stream.offset)
    remainder = b""
    while True:
        data = remainder + stream.read_available_bytes(request.options.chunk_bytes)
        if stream.at_end:
            break
        end = find_end(data)
        remainder = data[end:]
        if end:
            yield data[:end], stream.offset - len(remainder)
        if len(remainder) > MAX_RECORD_BYTES:
            raise InputError(
                f"{request.name} has a row of over {MAX_RECORD_BYTES >> 20} MiB or a quote that is never "
                f"closed, beginning {_format_record_start(remainder)}; {_NO_QUOTES_ADVICE}"
            )
    if data:
        data = data if data.endswith(b"\n") else data + b"\n"
        if remainder := data[find_end(data) :]:
            raise InputError(
                f"{request.name} has a quote that is never closed, in {_format_record_start(remainder)}; "
                f"{_NO_QUOTES_ADVICE}"
            )
        yield data, stream.offset


def _format_record_start(record: bytes) -> str:
    return repr(record[:60].decode(errors="replace").splitlines()[0])
