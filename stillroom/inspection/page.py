"""The result of an inspection, and its HTML page."""

import base64
import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from stillroom.common.output_file import open_output_file
from stillroom.tasks.task import Array


@dataclass(frozen=True, repr=False)
class Inspection:
    """What one or two models compute for a text and a word."""

    texts: tuple[str, ...]
    """The inspected text, and its pair if there is one."""
    word: str | None
    """The word whose senses were computed."""
    uses: int
    """The number of occurrences of `word` that were compared."""
    models: list[dict[str, Any]]
    """Each has `name`, `tokens`, `guesses`, `attributions`, `attention`, `nearest`, `senses` and `notes`."""

    def render_html(self) -> str:
        """Return a self-contained HTML page."""
        environment = Environment(
            loader=PackageLoader("stillroom.inspection", ""), autoescape=True, undefined=StrictUndefined
        )
        maps = [
            {
                "tokens": [token["token"] for token in view["tokens"]],
                "layers": [_quantize_attention(layer) for layer in view["attention"]],
            }
            for view in self.models
        ]
        return environment.get_template("page.html").render(vars(self), maps=maps)

    def save(self, path: str | Path) -> None:
        """Atomically write the page to `path`."""
        with open_output_file(Path(path)) as stream:
            stream.write(self.render_html().encode())

    def _repr_html_(self) -> str:
        """A sandboxed iframe isolates the page from the notebook."""
        style = "width: 100%; height: 52rem; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.render_html())}"></iframe>'


def _quantize_attention(layer: Array) -> dict[str, Any]:
    """Store the square root of each weight in one byte, which preserves the differences between small weights."""
    weights = np.rint(255 * np.sqrt(layer)).astype(np.uint8)
    return {"heads": len(layer), "rows": layer.shape[1], "roots": base64.b64encode(weights.tobytes()).decode()}
