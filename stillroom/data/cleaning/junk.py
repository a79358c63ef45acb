"""Detect documents that contain nothing to learn from."""

import re

MIN_BLOB_LENGTH = 200
MIN_BASE64_ALPHABET_SIZE = 51
"""DNA, protein and hexadecimal sequences use far fewer distinct characters than Base64."""

_LETTER_DIGIT_OR_EMOJI = re.compile(r"[^\W_]|[\u2600-\u27bf\U0001f300-\U0001faff]")
_NON_TEXT_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f\ufffd]")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{60,}+\n?)++[A-Za-z0-9+/]*+={0,2}")


def is_binary(text: str) -> bool:
    """Return whether more than a tenth of `text`, and more than 3 characters, are control or replacement characters."""
    return len(_NON_TEXT_CHARACTER.findall(text)) > max(3, len(text) // 10)


def get_junk_reason(text: str) -> str | None:
    """Return why the non-empty `text` is junk, or None if it is not."""
    if not _LETTER_DIGIT_OR_EMOJI.search(text):
        return "no words"
    if len(text) >= MIN_BLOB_LENGTH:
        if text[0] == text[-1] and not text.strip(text[0]):
            return "one repeated character"
        if _BASE64.fullmatch(text) and len(set(text)) >= MIN_BASE64_ALPHABET_SIZE:
            return "encoded data"
    return None
