"""Read the message bodies of `.eml` files and mailboxes, without attachments. Only a forward keeps its subject."""

import email
import email.policy
import re
from collections.abc import Iterator
from email.message import Message

from w3lib.encoding import resolve_encoding

from stillroom.common.errors import UserError
from stillroom.data.cleaning.mail_markers import FORWARD_SUBJECT
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow, Row, format_location

MAX_MESSAGE_BYTES = 200_000_000
MAX_SUBJECT_CHARACTERS = 2000
MBOX_SEPARATOR = re.compile(rb"From \S+ .{0,80}\d:\d\d")
ESCAPED_FROM = re.compile(rb"(?<=[\r\n])>(>*From )")


def read_mail(file: InputFile) -> Iterator[Row | MalformedRow]:
    """Yield the plain-text body, or else the HTML body, of each message in `file`."""
    with file.open_binary() as stream:
        message_lines: list[bytes] = []
        start_line, byte_count = 1, 0
        chunks = iter(lambda: stream.readline(MAX_MESSAGE_BYTES), b"")
        lines = (line for chunk in chunks for line in chunk.splitlines(keepends=True))  # Also splits at a lone CR.
        for line_number, line in enumerate(lines, 1):
            if file.format == "mbox" and line.startswith(b"From ") and MBOX_SEPARATOR.match(line):
                yield from _parse_message(file, start_line, message_lines)
                message_lines, start_line, byte_count = [], line_number, 0
            message_lines.append(line)
            byte_count += len(line)
            if byte_count >= MAX_MESSAGE_BYTES:
                location = format_location(file, start_line)
                raise UserError(f"{location}: a message may have {MAX_MESSAGE_BYTES:,} bytes at most")
        yield from _parse_message(file, start_line, message_lines)


def _parse_message(file: InputFile, start_line: int, lines: list[bytes]) -> Iterator[Row | MalformedRow]:
    content = b"".join(lines).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not content:
        return
    if b"\0" in content[:4]:
        raise UserError(f"{file.name} is not in an ASCII-based `encoding`, which mail requires. Save it as UTF-8")
    if file.format == "mbox":
        content = ESCAPED_FROM.sub(rb"\1", content)
    try:
        message = email.message_from_bytes(content)  # email.policy.default parses every header, and is far slower.
        bodies = (_extract_body(message, subtype, file.encoding) for subtype in ("plain", "html"))
        body = next(filter(str.strip, bodies), "")
    except UnicodeDecodeError as error:
        reason = f"the message is not {error.encoding} text; set `encoding` for messages that declare no charset"
        yield MalformedRow(start_line, reason)
    except (LookupError, ValueError, RecursionError):
        yield MalformedRow(start_line, "the message has malformed headers or an unknown charset")
    else:
        # Outlook marks a forward only in the subject. Without it, cleaning takes the forwarded mail for history.
        subject = _decode_subject(message)
        yield Row(start_line, [f"{subject}\n\n{body}" if body and FORWARD_SUBJECT.match(subject) else body])


def _decode_subject(message: Message) -> str:
    """Return the start of the subject of `message`. Undecodable bytes become replacement characters."""
    raw_subject = next((value for name, value in message.raw_items() if name.lower() == "subject"), "")
    if raw_subject.isascii() and "=?" not in raw_subject:  # Header parsing is slow, and only encoded text needs it.
        return " ".join(raw_subject[:MAX_SUBJECT_CHARACTERS].split())
    return " ".join(email.policy.default.header_fetch_parse("Subject", raw_subject[:MAX_SUBJECT_CHARACTERS]).split())


def _extract_body(part: Message, subtype: str, default_encoding: str) -> str:
    """Join the `text/subtype` parts outside attachments. Some clients split the body around inline images."""
    if part.get_content_disposition() == "attachment":
        return ""
    payload = part.get_payload() if part.is_multipart() else part.get_payload(decode=True)
    if part.get_content_maintype() == "multipart" and isinstance(payload, list):
        bodies = (_extract_body(child, subtype, default_encoding) for child in payload if isinstance(child, Message))
        return "\n".join(filter(None, bodies))
    if part.get_content_type() != f"text/{subtype}" or not isinstance(payload, bytes):
        return ""
    charset = part.get_content_charset("us-ascii")
    if charset == "us-ascii":  # The MIME default, which clients also write when they do not know the charset.
        return payload.decode(default_encoding)
    return payload.decode(resolve_encoding(charset) or charset)
