"""Request schemas of text-embeddings-inference, the OpenAI embeddings API and Hugging Face's inference clients."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

type FailFastList[T] = Annotated[list[T], Field(fail_fast=True)]
"""Validation stops at the first invalid item. Otherwise a million invalid items would produce a million errors."""
type TokenIds = FailFastList[Annotated[int, Field(ge=0)]]
type TextsOrTokenIds = str | FailFastList[str] | TokenIds | FailFastList[TokenIds]
type Records = dict[str, Any] | FailFastList[str | dict[str, Any]]
"""A record has the columns that the model was trained on."""


class RequestError(Exception):
    """Rejects a request with the HTTP `status`. `message` and `error_type` go into the response body."""

    def __init__(self, status: int, message: str, error_type: str = "Validation") -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type


class RequestBody(BaseModel):
    """Unknown keys are ignored, as they are by the servers that define these protocols."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)
    accepts_records: ClassVar[bool] = False
    """Whether `inputs` can be a record, in which case a body without `inputs` is that record."""


class TruncationOptions(RequestBody):
    """How to handle a text that exceeds the model's maximum length."""

    truncate: bool | None = None
    """By default such a text is truncated, as in training. `false` rejects it."""
    truncation_direction: Literal["Right", "right", "Left", "left"] = "right"


class InferenceParameters(TruncationOptions):
    """The `parameters` object of Hugging Face's inference clients."""

    top_k: PositiveInt | None = None
    targets: None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(TruncationOptions):
    """Texts, pairs or records to classify."""

    accepts_records = True
    inputs: str | FailFastList[str] | FailFastList[FailFastList[str]] | Records
    """A text, a pair `["a", "b"]`, a batch `[["a"], ["b", "c"]]`, or one or more records with the training columns."""
    raw_scores: bool = False
    parameters: InferenceParameters | None = None


class EmbedRequest(TruncationOptions):
    """Texts or records to embed, or token ids from `/tokenize`."""

    accepts_records = True
    inputs: TextsOrTokenIds | Records
    normalize: bool = True
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    """The name of the model's prompt to put before each text. Default: the model's default prompt, if any."""


class OpenAiEmbeddingsRequest(RequestBody):
    """Texts to embed."""

    input: TextsOrTokenIds
    """A text or a list of texts. Token ids are rejected."""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None


class SimilarityInputs(RequestBody):
    """A source sentence and the sentences to compare it with."""

    source_sentence: str
    sentences: FailFastList[str]


class SimilarityRequest(RequestBody):
    """Sentences to compare by cosine similarity."""

    inputs: SimilarityInputs
    parameters: InferenceParameters | None = None


class EmbedOrSimilarityRequest(EmbedRequest):
    """Texts to embed, or sentences to compare."""

    inputs: TextsOrTokenIds | SimilarityInputs | Records = Field(union_mode="left_to_right")  # type: ignore[assignment]


class RerankRequest(TruncationOptions):
    """Texts to rank by their relevance to a query."""

    query: str
    texts: FailFastList[str]
    raw_scores: bool = False
    return_text: bool = False


class TokenizeRequest(RequestBody):
    """Texts to tokenize."""

    inputs: str | FailFastList[str]
    add_special_tokens: bool = True


class TextRequest(RequestBody):
    """One text or record, or a list of them."""

    accepts_records = True
    inputs: str | Records
    parameters: InferenceParameters | None = None


class RecordRequest(TruncationOptions):
    """One input or a list of inputs, in the forms that `stillroom predict` takes."""

    accepts_records = True
    inputs: str | Records


class QuestionInput(RequestBody):
    """A question and the passage that may contain its answer."""

    question: str
    context: str


class QuestionAnsweringRequest(RequestBody):
    """One question or a list of questions."""

    accepts_records = True
    inputs: QuestionInput | FailFastList[QuestionInput]
