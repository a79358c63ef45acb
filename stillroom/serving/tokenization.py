"""Enforces the token limit of a request, and implements `/tokenize`."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from tokenizers import Encoding, Tokenizer

from stillroom.inference.predictor import Predictor
from stillroom.serving.protocol import RequestError, TokenizeRequest

SLICE_CHARACTERS = 16_384
MAX_TOKENS_PER_SLICE_BOUNDARY = 100
"""Splitting a word can add tokens. WordPiece splits a word of up to 100 characters, and maps longer ones to [UNK]."""


def check_token_count(token_count: int, max_tokens: int) -> None:
    """Reject the request if `token_count` exceeds `max_tokens`."""
    if token_count > max_tokens:
        raise RequestError(413, f"The request has over {max_tokens:,} tokens (--max-request-tokens)")


def check_long_texts(tokenizer: Tokenizer, texts: Iterable[str], max_tokens: int) -> None:
    """Reject the request if the long `texts` alone have clearly more than `max_tokens` tokens under `tokenizer`.

    A tokenizer allocates hundreds of bytes per token, so the texts are counted in slices before they are encoded whole.
    """
    min_token_count = 0
    for text in texts:
        if len(text) > SLICE_CHARACTERS:
            for start in range(0, len(text), SLICE_CHARACTERS):
                [encoding] = tokenizer.encode_batch_fast([text[start : start + SLICE_CHARACTERS]])
                min_token_count += max(0, len(encoding) - 2 * MAX_TOKENS_PER_SLICE_BOUNDARY)
                check_token_count(min_token_count, max_tokens)


def handle_tokenize(predictor: Predictor, request: TokenizeRequest, max_tokens: int) -> list[list[dict[str, Any]]]:
    """Tokenize the uncleaned texts of `request` with the tokenizer of `predictor`, up to `max_tokens` in total."""
    tokenizer = predictor.task.tokenizer
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    check_long_texts(tokenizer, texts, max_tokens)
    encodings: list[Encoding] = []
    for text in texts:
        # Unlike `encode`, `encode_batch` releases the GIL.
        encodings += tokenizer.encode_batch([text], add_special_tokens=request.add_special_tokens)
        check_token_count(sum(map(len, encodings)), max_tokens)
    return list(map(_format_tokens, texts, encodings))


def _format_tokens(text: str, encoding: Encoding) -> list[dict[str, Any]]:
    """Offsets count UTF-8 bytes, as in text-embeddings-inference."""
    boundaries = sorted({0, *(offset for span in encoding.offsets for offset in span)})
    segment_sizes = (len(text[start:stop].encode()) for start, stop in pairwise(boundaries))
    byte_offsets = dict(zip(boundaries, accumulate(segment_sizes, initial=0), strict=True))
    tokens: list[dict[str, Any]] = []
    for token_id, token, (start, stop), is_special in zip(
        encoding.ids, encoding.tokens, encoding.offsets, encoding.special_tokens_mask, strict=True
    ):
        if is_special:
            tokens.append({"id": token_id, "text": token, "special": True, "start": None, "stop": None})
        else:
            span = {"start": byte_offsets[start], "stop": byte_offsets[stop]}
            tokens.append({"id": token_id, "text": text[start:stop], "special": False, **span})
    return tokens
