"""The table of model routes. A task type lists the paths that it supports in `Task.routes`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stillroom.serving import handlers, protocol
from stillroom.serving.tokenization import handle_tokenize
from stillroom.tasks.task import Task


class Route(NamedTuple):
    """A POST route."""

    request_type: type[protocol.RequestBody]
    handler: Callable[..., Any]
    summary: str
    is_openai_route: bool = False


ROUTES = {
    "/predict": Route(protocol.PredictRequest, handlers.handle_predict, "Label scores, highest first"),
    "/embed": Route(protocol.EmbedRequest, handlers.handle_embed, "An embedding for each text"),
    "/v1/embeddings": Route(
        protocol.OpenAiEmbeddingsRequest,
        handlers.handle_openai_embeddings,
        "Embeddings in OpenAI's format",
        is_openai_route=True,
    ),
    "/similarity": Route(
        protocol.SimilarityRequest, handlers.handle_similarity, "Cosine similarities to the source sentence"
    ),
    "/rerank": Route(protocol.RerankRequest, handlers.handle_rerank, "Texts ranked by relevance to the query"),
    "/tag": Route(protocol.TextRequest, handlers.handle_tag, "Tagged spans with character offsets"),
    "/answer": Route(protocol.QuestionAnsweringRequest, handlers.handle_answer, "The answer span in the context"),
    "/fill_mask": Route(protocol.TextRequest, handlers.handle_fill_mask, "The top tokens for each [MASK]"),
    "/tokenize": Route(protocol.TokenizeRequest, handle_tokenize, "Each text's tokens"),
}
ROUTES["/embeddings"] = ROUTES["/v1/embeddings"]
RECORD_ROUTE = Route(protocol.RecordRequest, handlers.handle_records, "A prediction for each text or record")
"""Serves every path of a task type that is not in `ROUTES`."""
ROOT_ROUTES = {
    "/predict": ROUTES["/predict"]._replace(handler=handlers.handle_text_classification),
    "/embed": ROUTES["/embed"]._replace(
        request_type=protocol.EmbedOrSimilarityRequest, handler=handlers.handle_embed_or_similarity
    ),
}
"""The form that a task's first route takes at `/`, where Hugging Face's inference clients post every task."""


def get_supported_routes(task: Task) -> dict[str, Route]:
    """Return the routes of `task` by path."""
    routes = {path: ROUTES.get(path, RECORD_ROUTE) for path in (*task.routes, "/tokenize")}
    return routes | {"/": ROOT_ROUTES.get(task.routes[0], routes[task.routes[0]])}
