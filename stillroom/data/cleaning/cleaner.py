"""Apply the cleaning steps in order, and store their settings with a model."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stillroom.common.errors import UserError
from stillroom.data.cleaning import mail, markup
from stillroom.data.cleaning.junk import get_junk_reason, is_binary
from stillroom.data.cleaning.prefilter import Prefilter
from stillroom.data.cleaning.redaction import Redactor
from stillroom.data.cleaning.removals import EXCERPT_CHARACTERS, Removal, TextSpan, apply_spans, clip_spans
from stillroom.data.cleaning.settings import SHARED_OUTPUT_CONTEXT, CleaningSettings

CLEANING_FILE_NAME = "cleaning.json"
CLEANING_FORMAT_VERSION = 2
REDACTION_CONTEXT_CHARACTERS = 1000
"""How far past its excerpt a removed thread history is still searched for personal data."""

_INVISIBLE = "\xad\u200b-\u200f\u202a-\u202e\u2060"
_CONTROL_PREFILTER_PATTERN = r"[\x00-\x08\x0e-\x1f\x7f-\x9f\x{d800}-\x{dfff}\x{feff}\x{fffd}" + _INVISIBLE + "]"
# A colour code, or an invisible mark between ASCII characters, would hide the surrounding value from redaction.
_CONTROL_SEQUENCE = re.compile(
    rf"[\x00\ud800-\udfff\ufeff]|\x1b\[[0-9;]{{0,40}}[mK]|(?<=[ -~])[{_INVISIBLE}]++(?=[ -~])"
)
_PREFILTER = Prefilter([_CONTROL_PREFILTER_PATTERN, markup.PREFILTER_PATTERN, mail.PREFILTER_PATTERN])
_CONTROL_STEP, _HTML_STEP, _MAIL_STEP = range(3)


class CleaningResult(NamedTuple):
    """A cleaned document."""

    text: str
    removals: list[Removal]
    drop_reason: str | None
    """Why the document is not worth training on. `text` is cleaned regardless."""

    @property
    def changes(self) -> Counter[str]:
        """How often each rule was applied."""
        return Counter(removal.rule for removal in self.removals)


class _ParsedText(NamedTuple):
    """A document as plain text, before boilerplate and personal data are cut out."""

    text: str
    boilerplate: list[TextSpan]
    removals: list[Removal]
    is_binary: bool


class Cleaner:
    """Removes markup, mail boilerplate and personal data, identically in training and in inference."""

    def __init__(self, settings: CleaningSettings, predates_name_redaction: bool = False) -> None:
        values = {key: getattr(settings, key) for key in CleaningSettings.model_fields}
        self.settings = CleaningSettings.model_construct(**values)
        self.predates_name_redaction = predates_name_redaction
        """Whether the model was trained on text in which names, addresses and ids were not redacted."""
        self._redactor = Redactor(settings.redact) if settings.redact else None
        self.placeholders = self._redactor.placeholders if self._redactor else []

    def __reduce__(self) -> tuple[Any, ...]:
        return Cleaner, (self.settings, self.predates_name_redaction)

    def clean_text(self, text: str, is_html: bool = False, subject: str = "") -> CleaningResult:
        """Clean the document `text`.

        Set `is_html` if it is known to be HTML; otherwise that is detected. `subject` is the subject of a mail whose
        body is `text`.
        """
        parsed = self._parse_text(text, is_html, subject)
        # Boilerplate is context for redaction, but a long quoted history need not be searched to its end.
        search_end = len(parsed.text)
        if parsed.boilerplate and not parsed.text[parsed.boilerplate[-1][1] :].strip():
            search_end = parsed.boilerplate[-1][0] + EXCERPT_CHARACTERS + REDACTION_CONTEXT_CHARACTERS
        return self._build_result(parsed, self.find_personal_data(parsed.text[:search_end]))

    def clean_parts(self, parts: Sequence[str]) -> list[CleaningResult]:
        """Clean consecutive lines or paragraphs of one file as separate documents.

        Personal data is found in the concatenation of `parts`, which must keep their line breaks. A private key, or a
        password below its label, is therefore redacted wherever the file was split.
        """
        parsed_parts = [self._parse_text(part, is_html=False) for part in parts]
        values = self.find_personal_data("".join(parsed.text for parsed in parsed_parts))
        results, start, value_index = [], 0, 0
        for parsed in parsed_parts:
            end = start + len(parsed.text)
            while value_index < len(values) and values[value_index][1] <= start:
                value_index += 1
            has_value = value_index < len(values) and values[value_index][0] < end
            results.append(self._build_result(parsed, clip_spans(values, start, end) if has_value else []))
            start = end
        return results

    def clean_cells(self, cells: Sequence[str]) -> list[CleaningResult]:
        """Clean the `cells` of one row separately, so that a quoted thread in one does not extend into the next."""
        subject = mail.find_subject(cells) if len(cells) > 1 else ""
        return [self.clean_text(cell, subject=subject) for cell in cells]

    def clean_and_join(self, cells: Sequence[str]) -> str:
        """Return the cleaned `cells` as one text. Junk is not dropped, since someone has labelled the example."""
        return "\n\n".join(filter(None, (result.text for result in self.clean_cells(cells))))

    def find_personal_data(self, text: str) -> list[TextSpan]:
        """Return the span and type of each value that redaction replaces in `text`."""
        return self._redactor.find_values(text) if self._redactor else []

    def _parse_text(self, text: str, is_html: bool, subject: str = "") -> _ParsedText:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        steps = _PREFILTER.match_patterns(text)
        removals = []
        has_binary_data = _CONTROL_STEP in steps and is_binary(text)
        if _CONTROL_STEP in steps:
            text = _CONTROL_SEQUENCE.sub("", text)
            steps = _PREFILTER.match_patterns(text)
        if self.settings.html and (is_html or (_HTML_STEP in steps and markup.is_html(text))):
            converted = markup.convert_html_to_text(text, should_mark_signatures=self.settings.mail) + "\n"
            removals.append(Removal("html", max(0, len(text) - len(converted))))
            text = converted
            steps = _PREFILTER.match_patterns(text)
        boilerplate = mail.find_boilerplate(text, subject) if self.settings.mail and _MAIL_STEP in steps else []
        return _ParsedText(text, boilerplate, removals, has_binary_data)

    def _build_result(self, parsed: _ParsedText, values: list[TextSpan]) -> CleaningResult:
        text, removals = parsed.text, parsed.removals
        if parsed.boilerplate or values:
            text, span_removals = apply_spans(text, parsed.boilerplate, values)
            removals += span_removals
        text = text.strip()
        if not text:
            return CleaningResult(text, removals, "empty")
        if not self.settings.drop_junk:
            return CleaningResult(text, removals, None)
        return CleaningResult(text, removals, "binary" if parsed.is_binary else get_junk_reason(text))

    def adapt_to_span_task(self) -> "Cleaner":
        """Return the cleaner for a model that marks spans. An older model may have learned to mark names."""
        if not self.predates_name_redaction:
            return self
        return Cleaner(self.settings.with_kept_types(["NAME", "ADDRESS", "ID"]))

    def save(self, directory: Path) -> None:
        """Write the settings to `cleaning.json` in `directory`, with the literals of `redact.patterns` hashed."""
        settings = self.settings.model_dump(mode="json", context=SHARED_OUTPUT_CONTEXT)
        record = {"format": CLEANING_FORMAT_VERSION, "settings": settings}
        if self.predates_name_redaction:
            record["predates_name_redaction"] = True
        (directory / CLEANING_FILE_NAME).write_text(json.dumps(record, indent=2) + "\n")

    @classmethod
    def load(cls, directory: Path) -> "Cleaner":
        """Return a cleaner with the settings in `cleaning.json` in `directory`."""
        path = directory / CLEANING_FILE_NAME
        try:
            record = json.loads(path.read_text())
            version, settings = record["format"], dict(record["settings"])
            if version not in range(1, CLEANING_FORMAT_VERSION + 1):
                raise UserError(f"{path} has format {version}; this version reads 1 to {CLEANING_FORMAT_VERSION}")
            if version == 1 and settings.get("redact", True) is None:  # Format 1 stores `false` as null.
                settings["redact"] = False
            return cls(CleaningSettings(**settings), version == 1 or record.get("predates_name_redaction", False))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read the cleaning settings in {path}: {error}") from None


def upgrade_cleaning_file(directory: Path) -> None:
    """Rewrite the `cleaning.json` in `directory`, if any. One in format 1 has pattern literals in the clear."""
    if (directory / CLEANING_FILE_NAME).exists():
        Cleaner.load(directory).save(directory)
