"""Parses, validates, cleans and tokenizes a request body."""

from pydantic import ValidationError
from starlette.responses import Response

from stillroom.common.errors import UserError
from stillroom.inference.predictor import Predictor, PreparedBatch
from stillroom.serving.handlers import InferenceCall
from stillroom.serving.limits import ServerLimits
from stillroom.serving.protocol import RequestBody, RequestError, TokenizeRequest
from stillroom.serving.responses import make_json_response
from stillroom.serving.routes import Route
from stillroom.serving.tokenization import check_long_texts, check_token_count
from stillroom.tasks.examples import Example
from stillroom.tasks.task import TruncationSide, Window

MAX_REPORTED_ERRORS = 4
MAX_BATCH_TOKENIZED_CHARACTERS = 131_072
"""The examples of a larger request are tokenized one at a time, which bounds the tokenizer's memory."""


def prepare_request(
    predictor: Predictor, route: Route, body: bytearray, limits: ServerLimits
) -> tuple[InferenceCall, PreparedBatch] | Response:
    """Convert the `body` of a request for `route` to inputs for `predictor`, enforcing `limits`.

    A request that needs no forward pass gets its response instead.
    """
    request, is_bare_record = _parse_body(route, body)
    if isinstance(request, TokenizeRequest):
        texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
        _check_inputs(len(texts), texts, limits)
        return make_json_response(route.handler(predictor, request, limits.max_request_tokens))
    try:
        call: InferenceCall = route.handler(predictor, request)
    except UserError as error:
        prefix = "The body has no `inputs`, so it is read as a record. " if is_bare_record else ""
        raise RequestError(422, f"{prefix}{error}") from None
    input_count = len(call.examples) - 1 if call.has_query else len(call.examples)
    _check_inputs(input_count, [text for example in call.examples for text in example.texts], limits)
    truncation = call.truncation
    side: TruncationSide = "left" if truncation and truncation.truncation_direction.lower() == "left" else "right"
    try:
        examples = [predictor.parse_input(example) for example in call.examples]
        batch = _tokenize_examples(predictor, examples, side, limits.max_request_tokens)
    except UserError as error:
        raise RequestError(422, str(error)) from None
    if truncation and truncation.truncate is False and any(window.is_truncated for window in batch.flat_windows):
        max_length = predictor.task.config.max_length
        raise RequestError(413, f"An input has more than {max_length} tokens, and `truncate` is false")
    return call, batch


def _parse_body(route: Route, body: bytes | bytearray) -> tuple[RequestBody, bool]:
    """Return the request, and whether `body` is only a record."""
    try:
        return route.request_type.model_validate_json(body), False
    except ValidationError as error:
        details = error.errors(include_input=False, include_url=False)[:MAX_REPORTED_ERRORS]
    # The rest runs outside the handler, so that the exception does not keep the parsed input alive.
    lacks_inputs = any(detail["type"] == "missing" and detail["loc"] == ("inputs",) for detail in details)
    if lacks_inputs and route.request_type.accepts_records:
        return _parse_body(route, b'{"inputs":%b}' % bytes(body))[0], True
    messages = dict.fromkeys(f"{next(iter(detail['loc']), 'the body')}: {detail['msg']}" for detail in details)
    raise RequestError(400 if details[0]["type"] == "json_invalid" else 422, "; ".join(messages))


def _check_inputs(input_count: int, texts: list[str], limits: ServerLimits) -> None:
    if input_count > limits.max_client_batch_size:
        raise RequestError(413, f"The request has over {limits.max_client_batch_size} inputs (--max-client-batch-size)")
    if not texts or not all(map(str.strip, texts)):
        raise RequestError(400, "An input is empty", "Empty")


def _tokenize_examples(
    predictor: Predictor, originals: list[Example], side: TruncationSide, max_tokens: int
) -> PreparedBatch:
    task = predictor.task
    examples, redactions = predictor.clean_examples(originals)
    texts = [text for example in examples for text in example.texts]
    if task.output_level == "token":  # these tasks read the entire text instead of truncating it
        check_long_texts(task.tokenizer, texts, max_tokens)
    is_large = sum(map(len, texts)) > MAX_BATCH_TOKENIZED_CHARACTERS
    chunks = [[example] for example in examples] if is_large else [examples]
    windows: list[list[Window]] = []
    for chunk in chunks:
        windows += task.encode(chunk, side)
        check_token_count(sum(len(window.ids) for group in windows for window in group), max_tokens)
    return PreparedBatch(originals, examples, redactions, windows)
