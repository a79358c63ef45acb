"""Print an inspection as a table with one column per model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import regex
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stillroom.common.errors import UserError
from stillroom.inspection.page import Inspection
from stillroom.inspection.views import ModelView

DISPLAYED_CONTEXT_CHARACTERS = 45
LINKS_PER_HEAD = 2
LISTED_SPANS = 6


def print_inspection(inspection: Inspection, layer: int | None) -> None:
    """Print `inspection`, with the attention of `layer` (1-based; None selects the middle layer)."""
    formatters: dict[str, Callable[[ModelView], list[Text]]] = {
        "Tokens": _format_tokens,
        "Predictions": _format_predictions,
        "Deciding words": _format_attributions,
        "Attention": partial(_format_attention, layer=layer),
        "Nearest occurrences": _format_nearest_occurrences,
        "Senses": _format_senses,
        "Notes": lambda view: [_escape_text(note) for note in view["notes"]],
    }
    table = Table("", show_lines=True)
    for view in inspection.models:
        table.add_column(_escape_text(view["name"]), overflow="fold")
    for title, format_cell in formatters.items():
        cells = [format_cell(view) for view in inspection.models]
        if any(cells):
            table.add_row(title, *(Text("\n").join(lines) for lines in cells))
    Console().print(table)


def _escape_text(text: str, style: str = "") -> Text:
    """Escape control characters, so that the terminal does not interpret them."""
    return Text(regex.sub(r"\p{Cc}", lambda match: repr(match[0]).strip("'"), text), style)


def _format_tokens(view: ModelView) -> list[Text]:
    tokens = [token["token"] for token in view["tokens"]]
    return [_escape_text(f"{len(tokens)}: {' | '.join(tokens)}")] if tokens else []


def _format_predictions(view: ModelView) -> list[Text]:
    lines = []
    for table in view["guesses"]:
        lines.append(_escape_text(table["title"], "bold"))
        lines += [_escape_text(f"{row['score']:6.3f}  {row['answer']}") for row in table["rows"]]
    return lines


def _format_attributions(view: ModelView) -> list[Text]:
    """List the spans with the largest effect in either direction."""
    lines = []
    for attribution in view["attributions"]:
        lines.append(_escape_text(f"{attribution['label']}: {attribution['score']:.3f}", "bold"))
        for span in sorted(attribution["spans"], key=lambda span: -abs(span["effect"]))[:LISTED_SPANS]:
            words = " ".join(span["text"].split())[: 2 * DISPLAYED_CONTEXT_CHARACTERS]
            lines.append(_escape_text(f"{span['effect']:+6.2f}  {words} ({span['score_without']:.3f} without it)"))
    return lines


def _format_attention(view: ModelView, layer: int | None) -> list[Text]:
    """List each head's largest weights, except those on the diagonal and on the special tokens (attention sinks)."""
    layers = view["attention"]
    if not layers:
        return []
    if layer is None:
        layer = (len(layers) + 1) // 2
    if not 1 <= layer <= len(layers):
        raise UserError(f"--layer is {layer}, but {view['name']} has layers 1 to {len(layers)}")
    tokens = [token["token"].strip() for token in view["tokens"]]
    sink_indices = [0] if view["is_causal"] else [0, -1]
    lines = [Text(f"Layer {layer} of {len(layers)}", "bold")]
    for head, head_weights in enumerate(layers[layer - 1], 1):
        weights = head_weights.copy()
        np.fill_diagonal(weights, 0)
        weights[:, sink_indices] = 0
        queries, keys = np.unravel_index(np.argsort(-weights, axis=None)[:LINKS_PER_HEAD], weights.shape)
        links = [
            f"{tokens[query]} → {tokens[key]} {weights[query, key]:.0%}"
            for query, key in zip(queries, keys, strict=True)
            if weights[query, key]
        ]
        lines.append(_escape_text(f"head {head:>2}: {', '.join(links)}"))
    return lines


def _format_nearest_occurrences(view: ModelView) -> list[Text]:
    return [_format_occurrence(occurrence, f"{occurrence['similarity']:5.2f}  ") for occurrence in view["nearest"]]


def _format_senses(view: ModelView) -> list[Text]:
    lines = []
    for sense in view["senses"]:
        lines.append(Text(f"{sense['count']} occurrences", "bold"))
        lines += [_format_occurrence(occurrence, "- ") for occurrence in sense["uses"]]
    return lines


def _format_occurrence(occurrence: dict[str, Any], prefix: str) -> Text:
    before, after = (regex.sub(r"\s+", " ", occurrence[side]) for side in ("before", "after"))
    return (
        _escape_text(prefix + before[-DISPLAYED_CONTEXT_CHARACTERS:])
        + _escape_text(occurrence["word"], "bold underline")
        + _escape_text(after[:DISPLAYED_CONTEXT_CHARACTERS])
    )
