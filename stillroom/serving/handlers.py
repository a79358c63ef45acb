"""Route handlers. Each converts a request to model inputs, and defines how the outputs become the response."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from stillroom.inference.predictor import Predictor, PreparedBatch
from stillroom.serving import protocol
from stillroom.serving.protocol import RequestError
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, softmax
from stillroom.tasks.types.embedding import normalize_vectors
from stillroom.tasks.types.fill_mask import DEFAULT_TOP_K, MASK_PLACEHOLDER
from stillroom.tasks.types.sequence_classification import SequenceClassificationTask, sigmoid

MAX_TOP_K = 100
MAX_MASKS_PER_TEXT = 32
MAX_FILL_MASK_RESPONSE_CHARACTERS = 2_000_000
SCORE_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "none": np.asarray,
    "softmax": softmax,
    "sigmoid": sigmoid,
}
DEFAULT_PARAMETERS = protocol.InferenceParameters()
TRUNCATION_KEYS = frozenset(protocol.TruncationOptions.model_fields)
PIPELINE_ENTITY_KEYS = {"label": "entity_group", "text": "word"}
"""The entity keys that transformers' token classification pipeline names differently."""


class InferenceCall(NamedTuple):
    """The model inputs of one request, and the function that converts the model outputs to the response content."""

    examples: list[Example]
    build_response: Callable[[PreparedBatch, list[Array]], Any]
    truncation: protocol.TruncationOptions | None = None
    has_query: bool = False
    """Whether the first example is a query, which does not count towards `max_client_batch_size`."""


def handle_predict(predictor: Predictor, request: protocol.PredictRequest) -> InferenceCall:
    """Score the labels of `predictor` for each input of `request`. A flat list of two texts is one pair."""
    task = cast(SequenceClassificationTask, predictor.task)
    is_batch = isinstance(request.inputs, list) and not all(isinstance(item, str) for item in request.inputs)
    items: list[Any] = cast(list[Any], request.inputs) if is_batch else [request.inputs]
    if any(isinstance(item, list) and len(item) > 2 for item in items):
        raise RequestError(422, 'An input must be one text or a pair. Write a batch of texts as [["a"], ["b"], ["c"]]')
    parameters = request.parameters or DEFAULT_PARAMETERS
    function_name = "none" if request.raw_scores else parameters.function_to_apply
    top_k = parameters.top_k or len(predictor.labels)

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        predictions = predictor.decode_outputs(batch, outputs, 0 if function_name else top_k)
        if function_name:
            rankings = [task.rank_labels(SCORE_FUNCTIONS[function_name](logits), top_k) for logits in outputs]
        else:
            rankings = [prediction["scores"] for prediction in predictions]
        results = [[{"label": label, "score": score} for label, score in ranking.items()] for ranking in rankings]
        return results if is_batch else results[0]

    parameters_set_truncation = not parameters.model_fields_set.isdisjoint(TRUNCATION_KEYS)
    examples = [
        Example.from_texts(item or [""]) if isinstance(item, list) else _parse_item(predictor, item) for item in items
    ]
    return InferenceCall(examples, build_response, parameters if parameters_set_truncation else request)


def handle_text_classification(predictor: Predictor, request: protocol.PredictRequest) -> InferenceCall:
    """Like `handle_predict`, but `request` is always a batch for `predictor`, as Hugging Face's clients expect."""
    inputs = request.inputs if isinstance(request.inputs, list) else [request.inputs]
    batch = [[item] if isinstance(item, str) else item for item in inputs]
    return handle_predict(predictor, request.model_copy(update={"inputs": batch}))


def _parse_item(predictor: Predictor, item: str | dict[str, Any] | list[int]) -> Example:
    """Token ids are decoded to text, so they must come from the model's tokenizer."""
    if isinstance(item, str):
        return Example(item)
    if isinstance(item, dict):
        example = predictor.parse_input(item)
        item.clear()  # the other columns would stay in memory with the request, at up to 30 times their JSON size
        return example
    tokenizer = predictor.task.tokenizer
    if max(item, default=0) >= tokenizer.get_vocab_size():
        raise RequestError(422, "The token ids are not from this model's tokenizer. Send the text", "Tokenizer")
    return Example(tokenizer.decode(item))


def _parse_texts(predictor: Predictor, inputs: Any) -> list[Example]:
    """Return one single-text example for each text, record or list of token ids in `inputs`."""
    is_single_input = not isinstance(inputs, list) or (inputs and isinstance(inputs[0], int))
    return [_parse_item(predictor, item)._replace(pair=None) for item in ([inputs] if is_single_input else inputs)]


def _postprocess_embeddings(outputs: list[Array], dimensions: int | None, normalize: bool) -> Array:
    if dimensions and dimensions > len(outputs[0]):
        raise RequestError(422, f"`dimensions` is {dimensions}, but this model's embeddings have {len(outputs[0])}")
    vectors = np.array([vector[:dimensions] for vector in outputs])
    return normalize_vectors(vectors) if normalize else vectors


def handle_embed(predictor: Predictor, request: protocol.EmbedRequest) -> InferenceCall:
    """Embed each input of `request` with `predictor`."""

    def build_response(_: PreparedBatch, outputs: list[Array]) -> Array:
        return _postprocess_embeddings(outputs, request.dimensions, request.normalize)

    examples = [
        example._replace(prompt_name=request.prompt_name or example.prompt_name)
        for example in _parse_texts(predictor, request.inputs)
    ]
    return InferenceCall(examples, build_response, request)


def handle_openai_embeddings(predictor: Predictor, request: protocol.OpenAiEmbeddingsRequest) -> InferenceCall:
    """Embed each input of `request` with `predictor`, and respond in OpenAI's format."""
    if isinstance(request.input, list) and not all(isinstance(item, str) for item in request.input):
        # OpenAI's clients tokenize with tiktoken, and its ids cannot be told apart from this model's.
        raise RequestError(
            422,
            "`input` holds token ids, which OpenAI clients compute with another tokenizer than this model's. "
            "Send the text: in LangChain, set OpenAIEmbeddings(check_embedding_ctx_length=False). "
            "To embed ids from this server's /tokenize, use /embed",
            "Tokenizer",
        )

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        vectors: Any = _postprocess_embeddings(outputs, request.dimensions, normalize=True)
        if request.encoding_format == "base64":
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
        token_count = sum(len(window.ids) for window in batch.flat_windows)
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return {"object": "list", "data": data, "model": predictor.bundle_metadata["name"], "usage": usage}

    return InferenceCall(_parse_texts(predictor, request.input), build_response)


def _compute_query_similarities(outputs: list[Array]) -> Array:
    vectors = normalize_vectors(np.array(outputs))
    similarities: Array = vectors[1:] @ vectors[0]
    return similarities


def _prepend_query(
    query: str, texts: list[str], prompt_names: tuple[str | None, str | None] = (None, None)
) -> list[Example]:
    query_prompt_name, text_prompt_name = prompt_names
    examples = [Example(text, prompt_name=text_prompt_name) for text in texts]
    return [Example(query, prompt_name=query_prompt_name), *examples] if examples else []


def handle_similarity(predictor: Predictor, request: protocol.SimilarityRequest) -> InferenceCall:
    """Compute the cosine similarity, under `predictor`, of each sentence of `request` with its source sentence."""
    examples = _prepend_query(request.inputs.source_sentence, request.inputs.sentences)
    return InferenceCall(
        examples, lambda _, outputs: _compute_query_similarities(outputs), request.parameters, has_query=True
    )


def handle_embed_or_similarity(predictor: Predictor, request: protocol.EmbedOrSimilarityRequest) -> InferenceCall:
    """Embed or compare texts with `predictor`, depending on the form of the inputs of `request`."""
    if isinstance(request.inputs, protocol.SimilarityInputs):
        return handle_similarity(predictor, protocol.SimilarityRequest(inputs=request.inputs))
    return handle_embed(predictor, request)


def handle_rerank(predictor: Predictor, request: protocol.RerankRequest) -> InferenceCall:
    """Rank the texts of `request` by cosine similarity, or by the output of `predictor` if it is a classifier."""
    if predictor.task.is_bi_encoder:
        return InferenceCall(
            _prepend_query(request.query, request.texts, predictor.task.pair_prompt_names),
            lambda _, outputs: _build_ranking(request, _compute_query_similarities(outputs)),
            request,
            has_query=True,
        )
    task = cast(SequenceClassificationTask, predictor.task)
    if len(predictor.labels) != 1:
        message = f"/rerank needs a model with one output, but this model has {len(predictor.labels)}"
        raise RequestError(424, message, "Backend")

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        predictor.decode_outputs(batch, outputs)  # counts the predictions in /metrics
        logits = np.array(outputs)
        scores = logits if request.raw_scores else task.compute_scores(logits)
        return _build_ranking(request, scores[:, 0])

    return InferenceCall([Example(request.query, text) for text in request.texts], build_response, request)


def _build_ranking(request: protocol.RerankRequest, scores: Array) -> list[dict[str, Any]]:
    ranking = [{"index": index, "score": scores[index]} for index in np.argsort(-scores, kind="stable").tolist()]
    if request.return_text:
        for entry in ranking:
            entry["text"] = request.texts[entry["index"]]
    return ranking


def _unwrap_single_result(results: list[Any], inputs: Any) -> Any:
    """A list of inputs gets a list of results, and a single input gets a single result."""
    return results if isinstance(inputs, list) else results[0]


def handle_tag(predictor: Predictor, request: protocol.TextRequest) -> InferenceCall:
    """Tag each text of `request` with `predictor`, and respond like transformers' token classification pipeline."""

    def rename_keys(entity: dict[str, Any]) -> dict[str, Any]:
        return {PIPELINE_ENTITY_KEYS.get(key, key): value for key, value in entity.items()}

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        predictions = predictor.decode_outputs(batch, outputs)
        results = [list(map(rename_keys, prediction["entities"])) for prediction in predictions]
        return _unwrap_single_result(results, request.inputs)

    return InferenceCall(_parse_texts(predictor, request.inputs), build_response)


def handle_answer(predictor: Predictor, request: protocol.QuestionAnsweringRequest) -> InferenceCall:
    """Answer each question of `request` with `predictor`."""
    questions = request.inputs if isinstance(request.inputs, list) else [request.inputs]

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        return _unwrap_single_result(predictor.decode_outputs(batch, outputs), request.inputs)

    return InferenceCall([Example(item.question, item.context) for item in questions], build_response)


def handle_records(predictor: Predictor, request: protocol.RecordRequest) -> InferenceCall:
    """Respond with the unchanged prediction of `predictor` for each input of `request`."""
    inputs = request.inputs if isinstance(request.inputs, list) else [request.inputs]
    examples = [predictor.parse_input(item) for item in inputs]

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        return _unwrap_single_result(predictor.decode_outputs(batch, outputs), request.inputs)

    return InferenceCall(examples, build_response, request)


def handle_fill_mask(predictor: Predictor, request: protocol.TextRequest) -> InferenceCall:
    """Fill each mask in the texts of `request` with `predictor`, and respond like transformers' fill-mask pipeline."""
    examples = _parse_texts(predictor, request.inputs)
    mask_token = predictor.task.config.mask_token or MASK_PLACEHOLDER
    texts = [example.text.replace(mask_token, MASK_PLACEHOLDER) for example in examples]
    if not all(0 < text.count(MASK_PLACEHOLDER) <= MAX_MASKS_PER_TEXT for text in texts if text):
        raise RequestError(422, f"Each text needs 1 to {MAX_MASKS_PER_TEXT} occurrences of {MASK_PLACEHOLDER}")
    requested_top_k = request.parameters.top_k if request.parameters else None
    top_k = min(requested_top_k or DEFAULT_TOP_K, MAX_TOP_K)
    # Every candidate for every mask repeats its text.
    if top_k * sum(len(text) * text.count(MASK_PLACEHOLDER) for text in texts) > MAX_FILL_MASK_RESPONSE_CHARACTERS:
        raise RequestError(413, "The response would exceed 2 MB. Send shorter texts, fewer masks or a lower `top_k`")

    def build_response(batch: PreparedBatch, outputs: list[Array]) -> Any:
        predictions = predictor.decode_outputs(batch, outputs, top_k)
        return _unwrap_single_result(list(map(_format_mask_candidates, texts, predictions)), request.inputs)

    return InferenceCall(examples, build_response, request.parameters)


def _format_mask_candidates(text: str, prediction: Prediction) -> Any:
    segments = text.split(MASK_PLACEHOLDER)
    if len(prediction["masks"]) != len(segments) - 1:
        message = f"A {MASK_PLACEHOLDER} is beyond the model's maximum length, or in text that cleaning removes"
        raise RequestError(413, message)
    results = []
    for index, candidates in enumerate(prediction["masks"], 1):
        prefix, suffix = MASK_PLACEHOLDER.join(segments[:index]), MASK_PLACEHOLDER.join(segments[index:])
        results.append(
            [
                {
                    "score": candidate["score"],
                    "token": candidate["id"],
                    "token_str": candidate["token"],
                    "sequence": prefix + candidate["token"] + suffix,
                }
                for candidate in candidates
            ]
        )
    return results if len(results) > 1 else results[0]
