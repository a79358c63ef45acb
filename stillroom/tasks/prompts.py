"""Choosing the prompt that an embedding model puts before a text."""

from stillroom.common.errors import UserError
from stillroom.tasks.config import EmbeddingConfig
from stillroom.tasks.examples import Example

QUERY_PROMPT_NAME = "query"
DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")
"""In sentence-transformers' order of preference."""


class Prompts:
    """The prompts of `config`. A single text gets the default prompt, and a pair the query and document prompts."""

    def __init__(self, config: EmbeddingConfig) -> None:
        # As in sentence-transformers, every model has a query and a document prompt, which may be empty.
        self._prompts = {QUERY_PROMPT_NAME: "", DOCUMENT_PROMPT_NAMES[0]: ""} | config.prompts
        self._is_symmetric = config.is_symmetric
        self._default_prompt = config.prompts.get(config.default_prompt_name or "", "")

    @property
    def pair_prompt_names(self) -> tuple[str | None, str | None]:
        """The prompt names for a query and a document. None, the default prompt, if the model has neither."""
        prompts = self._prompts
        document_name = next((name for name in DOCUMENT_PROMPT_NAMES if prompts.get(name)), DOCUMENT_PROMPT_NAMES[0])
        if self._is_symmetric or not (prompts[QUERY_PROMPT_NAME] or prompts[document_name]):
            return None, None
        return QUERY_PROMPT_NAME, document_name

    def get_prompt(self, prompt_name: str | None) -> str:
        """Return the prompt `prompt_name`, or the default prompt for None."""
        if prompt_name is None:
            return self._default_prompt
        if not isinstance(prompt_name, str) or prompt_name not in self._prompts:
            names = ", ".join(self._prompts)
            raise UserError(f"prompt_name is {str(prompt_name)[:40]!r}, but the model's prompts are {names}")
        return self._prompts[prompt_name]

    def select_default(self, prompt_name: str) -> None:
        """Make `prompt_name` the default prompt."""
        self._default_prompt = self.get_prompt(prompt_name)

    def get_example_prompts(self, example: Example) -> list[str]:
        """Return the prompt for each text of `example`."""
        if example.pair is None:
            return [self.get_prompt(example.prompt_name)]
        query_name, document_name = self.pair_prompt_names
        return [self.get_prompt(example.prompt_name or query_name), self.get_prompt(document_name)]
