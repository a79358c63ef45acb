"""Distinguish HTML from text that mentions HTML, and convert it to plain text.

The converter scans tags without building a tree, because tree builders and `html.parser` take quadratic time on
nested or unclosed tags.
"""

import html
import re
from itertools import pairwise

from stillroom.data.cleaning.signatures import DELIMITER

PREFILTER_PATTERN = r"(?i)</[a-z]|<(?:br|p|html|body|div|!doctype)\b"
MIN_KNOWN_TAG_FRACTION = 0.7
MAX_PLAIN_LINE_BREAKS = 2
"""More line breaks than this before the first tag or after the last indicate plain text with an HTML sample."""

_PARAGRAPH_TAGS = {
    "p", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "dl", "table",
    "pre", "blockquote", "hr",
}  # fmt: skip
_LINE_TAGS = {
    "div", "li", "tr", "dt", "dd", "section", "article", "header", "footer", "main", "nav",
    "aside", "address", "center", "form", "figure", "figcaption", "caption", "details", "summary", "option", "body",
    "html",
}  # fmt: skip
_INLINE_TAGS = {
    "a", "b", "i", "u", "s", "em", "strong", "span", "font", "code", "tt",
    "sub", "sup", "small", "img", "br", "td", "th", "tbody", "thead", "tfoot", "col",
    "colgroup", "o:p", "wbr", "kbd", "mark", "del", "ins", "big",
}  # fmt: skip
_KNOWN_TAGS = _PARAGRAPH_TAGS | _LINE_TAGS | _INLINE_TAGS | {"head", "meta", "link", "base", "style"}

# Every alternative that starts to match also succeeds at the end of the text, so nothing is scanned twice.
_TOKEN = re.compile(
    r"""<!--.*?(?:-->|\Z)
      | <(?P<hidden>script|style|title|template)(?=[\s>]).*?(?:</(?P=hidden)\s*+>|\Z)
      | <[!?][^>]*+>?
      | <(?P<close>/?)(?P<name>[a-z][a-z0-9:-]*+)(?=[\s/>])
        (?P<attributes>(?:[^>=]++|=\s*+(?:"[^"]*+"|'[^']*+')?)*+)(?P<end>>?)""",
    re.I | re.S | re.X,
)
_DOCUMENT_START = re.compile(
    r"\s*+(?:<\?xml[^>]*+>\s*+)?(?>(?:<!--.*?-->\s*+)*)<(?:!doctype\s+html|(?:html|head|body|meta)(?:\s+[\w:-]++=|>\s*+<))",
    re.I | re.S,
)
_MAIL_CLIENT_ATTRIBUTE = re.compile(
    r"""\b(?:class|id|type)=["']?(?:gmail_|Mso[A-Z]|moz-(?:cite|sig)|yahoo_quoted|protonmail_|divRplyFwdMsg|cite\b)"""
)
_SIGNATURE_ATTRIBUTE = re.compile(
    r"""gmail_signature|moz-signature|data-signatureblock|\bid=["']?(?:x_)?[Ss]ignature\b"""
)
_INDENT_ATTRIBUTE = re.compile(r"(?!.*(?:cite|quote|solid)).*margin", re.I | re.S)
_CODE_MARKUP = re.compile(r"```|`<|\{code|\{noformat|\{\{<")
_HTML_MENTION = re.compile(r"(?<![./])\b(?:x?html|xml|(?-i:tags?)|elements?|markup|test ?case)\b", re.I)
_PLAIN_TEXT_LAYOUT = re.compile(r"\n\n|^(?:#{1,6}|-) \S.*\n|\n(?:#{1,6}|-) \S")
_ENTITY = re.compile(r"&#?\w{1,32};")
_WHITESPACE = re.compile(r"[ \t\r\n\f]+")


def is_html(text: str) -> bool:
    """Return whether `text` is an HTML document or fragment, as opposed to text that quotes some tags."""
    if _DOCUMENT_START.match(text):
        return True
    tokens = [token for token in _TOKEN.finditer(text) if token["end"] or token["hidden"]]
    tags = [token for token in tokens if token["end"]]
    # Chat lines such as "<p> hello" never close a tag.
    if not any(tag["close"] or (tag["name"].lower() == "br" and not _is_chat_nickname(tag)) for tag in tags):
        return False
    is_from_mail_client = bool(_MAIL_CLIENT_ATTRIBUTE.search(text))
    if _has_plain_text_layout(text, tokens) and "<pre" not in text and not is_from_mail_client:
        return False
    known_count = sum(tag["name"].lower() in _KNOWN_TAGS for tag in tags)
    prefix = text[: tags[0].start()].strip()
    if not prefix:
        is_mostly_known = known_count >= MIN_KNOWN_TAG_FRACTION * len(tags)
        return tags[0]["name"].lower() in _KNOWN_TAGS and is_mostly_known and "```" not in text
    if _CODE_MARKUP.search(text) or prefix.count("\n") > MAX_PLAIN_LINE_BREAKS:
        return False
    if is_from_mail_client:
        return True
    is_introduced = prefix.endswith((":", '"', "'", "=", "("))
    has_plain_suffix = text.count("\n", tags[-1].end()) > MAX_PLAIN_LINE_BREAKS
    if known_count < len(tags) or is_introduced or has_plain_suffix:
        return False
    return not _HTML_MENTION.search(_TOKEN.sub(" ", text))


def _has_plain_text_layout(text: str, tags: list[re.Match[str]]) -> bool:
    """Return whether blank lines or Markdown lists, which conversion would lose, lie outside the `tags`."""
    gaps = [text[left.end() : right.start()] for left, right in pairwise(tags) if not _encloses_paragraph(left, right)]
    gaps += [text[: tags[0].start()], text[tags[-1].end() :]]
    return any(_PLAIN_TEXT_LAYOUT.search(gap.strip()) for gap in gaps)


def _encloses_paragraph(left: re.Match[str], right: re.Match[str]) -> bool:
    return left["name"] == right["name"] == "p" and not left["close"] and bool(right["close"])


def _is_chat_nickname(tag: re.Match[str]) -> bool:
    prefix = tag.string[max(0, tag.start() - 2) : tag.start()]
    return prefix in ("", "] ") and tag.string.startswith(" ", tag.end())


def convert_html_to_text(document: str, should_mark_signatures: bool) -> str:
    """Return the text of the HTML `document`, with block quotes prefixed by "> " as in plain-text mail.

    With `should_mark_signatures`, the plain-text signature delimiter precedes a mail client's signature element.
    """
    writer = _TextWriter()
    position = 0
    for tag in _TOKEN.finditer(document):
        if tag["name"] and not tag["end"]:
            break
        writer.write_text(document[position : tag.start()])
        position = tag.end()
        if tag["name"]:
            writer.handle_tag(tag["name"].lower(), bool(tag["close"]), tag["attributes"])
            if should_mark_signatures and _SIGNATURE_ATTRIBUTE.search(tag["attributes"]):
                writer.start_signature()
    writer.write_text(document[position:])
    writer.flush_line()
    return "\n".join(writer.lines)


class _TextWriter:
    """Accumulates plain-text lines from a stream of text and tags."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._line_parts: list[str] = []
        self._pre_depth = 0
        self._quote_depth = 0
        self._open_blockquotes: list[bool] = []
        """For each open `blockquote`, whether it is a quote. Mail clients also use the element for indentation."""

    def write_text(self, text: str) -> None:
        self._line_parts.append(text)

    def handle_tag(self, name: str, is_closing: bool, attributes: str) -> None:
        if name == "br":
            if not self.flush_line():
                self._write_blank_line()
        elif name in _LINE_TAGS:
            self.flush_line()
        elif name in _PARAGRAPH_TAGS:
            self.flush_line()
            if name == "pre":
                self._pre_depth = max(0, self._pre_depth - 1) if is_closing else self._pre_depth + 1
            elif name == "blockquote":
                self._track_blockquote(is_closing, attributes)
            self._write_blank_line()
        elif name in ("td", "th"):
            self.write_text(" ")

    def start_signature(self) -> None:
        self.flush_line()
        if self._quote_depth or DELIMITER in self.lines[-2:]:
            return
        self.lines.append(DELIMITER)

    def flush_line(self) -> bool:
        """End the current line, and return whether it had any text."""
        text = "".join(self._line_parts)
        self._line_parts.clear()
        if not self._pre_depth:
            text = _WHITESPACE.sub(" ", text).lstrip()
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text).replace("\xa0", " ").rstrip().lstrip("\n")
        if text == DELIMITER.strip() and not self._quote_depth:
            self.start_signature()
        elif text:
            prefix = "> " if self._quote_depth else ""
            self.lines += [prefix + line for line in text.split("\n")]
        return bool(text)

    def _track_blockquote(self, is_closing: bool, attributes: str) -> None:
        if not is_closing:
            self._open_blockquotes.append(not _INDENT_ATTRIBUTE.match(attributes))
            self._quote_depth += self._open_blockquotes[-1]
        elif self._open_blockquotes:
            self._quote_depth -= self._open_blockquotes.pop()

    def _write_blank_line(self) -> None:
        """Inside a quote the blank line is quoted too, so that the quote remains one block."""
        if self.lines and self.lines[-1] not in ("", ">"):
            self.lines.append(">" if self._quote_depth and self.lines[-1].startswith(">") else "")
        elif self.lines and not self._quote_depth:
            self.lines[-1] = ""
