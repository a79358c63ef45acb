"""Stillroom turns a team's text into a small, fast model.

Each function imports what it needs when it is called, so that importing the package is fast.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillroom.common.errors import RunError, UserError
from stillroom.common.hub_timeouts import clamp_hub_timeouts

if TYPE_CHECKING:
    from stillroom.evaluation.result import Evaluation
    from stillroom.inference.predictor import Predictor
    from stillroom.inspection.page import Inspection
    from stillroom.pipeline.stages.base import RunResult
    from stillroom.pipeline.status.output import OutputStatus
    from stillroom.pipeline.sweep.results import SweepResult
    from stillroom.publishing.publisher import Publication

__all__ = [
    "RunError",
    "UserError",
    "audit_labels",
    "evaluate",
    "get_status",
    "inspect",
    "load",
    "predict",
    "publish",
    "run",
    "serve",
    "suggest_labels",
    "sweep",
]

clamp_hub_timeouts()


def run(
    recipe: str | Path | dict[str, Any],
    overrides: Iterable[str] = (),
    *,
    until: str | None = None,
    overwrite: bool = False,
) -> "RunResult":
    """Run the stages of a recipe. Finished stages are skipped and unfinished ones are resumed.

    Args:
        recipe: The path of a YAML file, or its contents as a dict.
        overrides: Strings of the form `key.path=value`.
        until: The name of the last stage to run. By default all stages run.
        overwrite: Whether to replace results that were produced with other settings or inputs.
    """
    from stillroom.pipeline.recipe import load_recipe

    validated_recipe = load_recipe(recipe, overrides)  # first, so that an error is reported before the slow imports
    from stillroom.pipeline.runner import run_recipe

    return run_recipe(validated_recipe, until, overwrite)


def sweep(
    recipe: str | Path | dict[str, Any],
    values: Iterable[str],
    *,
    samples: int | None = None,
    parallel: int | None = None,
    early_stopping: bool = True,
    until: str | None = None,
    overwrite: bool = False,
    address: str | None = None,
    cluster: str | Path | None = None,
    detach: bool = False,
) -> "SweepResult | None":
    """Train a recipe with each combination of some values, and rank the trials. Calling it again resumes.

    Args:
        recipe: The path of a YAML file, or its contents as a dict.
        values: Strings of the form `key.path=a,b,c`. A key with one value is an override for all trials.
        samples: The number of random combinations to try. By default all are tried.
        parallel: The number of trials at a time. By default, as many as fit.
        early_stopping: Whether to stop the trials that are far behind another.
        until: The name of the stage to rank and to stop after. By default the last training stage is ranked.
        overwrite: Whether to replace results that were produced with other settings or inputs.
        address: The URL of a Ray Jobs API, to run there as a job.
        cluster: The `ray up` file of a cluster, instead of `address`.
        detach: Whether to return None as soon as the cluster accepts the job.
    """
    from stillroom.pipeline.sweep.grid import SweepOptions, expand_grid

    if parallel is not None and parallel < 1:
        raise UserError(f"parallel is {parallel}, but it must be at least 1")
    trials = expand_grid(recipe, [values] if isinstance(values, str) else values, samples)
    options = SweepOptions(parallel=parallel, early_stopping=early_stopping, until=until, overwrite=overwrite)
    if address is None and cluster is None and not detach:
        from stillroom.pipeline.sweep.runner import run_sweep

        return run_sweep(trials, options)
    from stillroom.pipeline.sweep.remote import SweepRequest, submit_sweep

    return submit_sweep(
        SweepRequest(trials=trials, options=options), address, Path(cluster) if cluster else None, detach
    )


def get_status(output: str | Path) -> "OutputStatus":
    """Return the stages of the run or the sweep in `output`, their progress, and the process that holds it."""
    from stillroom.pipeline.status.output import read_output_status

    return read_output_status(str(output))


def publish(
    model: str | Path,
    destination: str,
    *,
    data: str | Path | Iterable[str | Path] = (),
    public: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> "Publication":
    """Upload a model with its card, and return its URL, its version, its files and the card.

    Args:
        model: A model directory or a bundle.
        destination: `OWNER/NAME` on the Hugging Face Hub, or `wandb://[ENTITY/]PROJECT/NAME[:ALIAS]`.
        data: Labelled files on which to compute the card's scores. By default they come from the run's report.
        public: Whether anyone may download it from the Hub.
        overwrite: Whether to replace a model on the Hub that Stillroom did not publish.
        dry_run: Whether to return the files and the card without sending anything.
    """
    from stillroom.common.logs import log_to_console
    from stillroom.publishing.publisher import publish_model

    with log_to_console():
        return publish_model(str(model), destination, _list_strings(data), public, overwrite, dry_run)


def load(model: str | Path, *, prompt_name: str | None = None, **sampling: Any) -> "Predictor":
    """Load a model. Call the result with one text or with many.

    Args:
        model: A model directory, a bundle or a Hub name.
        prompt_name: For an embedding model: the prompt to put before each text, instead of the default prompt.
        sampling: For a decoder: `max_new_tokens`, `temperature`, `top_k` and `seed`.
    """
    from stillroom.inference.loading import load_predictor
    from stillroom.inference.sampling import SamplingSettings

    return load_predictor(model, sampling=SamplingSettings.from_options(sampling), prompt_name=prompt_name)


def predict(
    model: str | Path,
    files: str | Path | Iterable[str | Path],
    output: str | Path,
    *,
    text: str | list[str] | None = None,
    pair: str | list[str] | None = None,
    keep: str | list[str] | None = None,
    output_format: str | None = None,
    encoding: str | None = None,
    top: int = 0,
    prompt_name: str | None = None,
    address: str | None = None,
    cluster: str | Path | None = None,
    workers: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **sampling: Any,
) -> dict[str, Any]:
    """Write a prediction for each row of some files, and return a summary of the rows, errors, labels and scores.

    Args:
        model: A model directory, a bundle or a Hub name.
        files: Files, directories or globs, which may be in a bucket.
        output: A file, or a string that ends in `/` for a directory of parts. Either may be in a bucket.
        text: The text columns. Defaults to those of training.
        pair: The columns of a pair's second text.
        keep: Columns to copy, such as an id.
        output_format: `jsonl`, `csv`, `tsv`, `parquet` or `xlsx`. By default the suffix of `output` selects it.
        encoding: The encoding of `files`. Defaults to UTF-8.
        top: The number of alternative labels or tokens to include.
        prompt_name: For an embedding model: the prompt to put before each text.
        address: The URL of a Ray Jobs API, to run there as a resumable job.
        cluster: The `ray up` file of a cluster, instead of `address`.
        workers: The maximum number of Ray workers. Without a cluster, they run on this machine.
        device: `auto`, `cpu` or `cuda`, for Ray workers.
        overwrite: Whether to replace parts that were made with other inputs or options.
        sampling: For a decoder: `max_new_tokens`, `temperature`, `top_k` and `seed`.
    """
    from stillroom.inference.prediction_request import PredictionRequest
    from stillroom.inference.prediction_rows import ColumnSelection
    from stillroom.inference.sampling import SamplingSettings
    from stillroom.pipeline.prediction_job import run_prediction, submit_prediction

    if not (patterns := _list_strings(files)):
        raise UserError("`files` is empty")
    is_remote = address is not None or cluster is not None
    request = PredictionRequest(
        str(model),
        [],
        patterns,
        ColumnSelection(_list_strings(text) or None, _list_strings(pair) or None, _list_strings(keep)),
        output=str(output),
        output_format=output_format,
        encoding=encoding,
        top=top,
        prompt_name=prompt_name,
        sampling=SamplingSettings.from_options(sampling),
        overwrite=overwrite,
        uses_ray=is_remote or workers is not None,
        workers=workers,
        device=device,
    )
    if is_remote:
        return submit_prediction(request, address, Path(cluster) if cluster else None)
    return run_prediction(request)


def _list_strings(values: str | Path | Iterable[str | Path] | None) -> list[str]:
    return [str(values)] if isinstance(values, str | Path) else [str(value) for value in values or ()]


def serve(bundle: str | Path, port: int = 0) -> AbstractContextManager[str]:
    """Serve `bundle` on the loopback interface for the duration of a `with` block, which receives the URL.

    The default `port` of 0 selects a free port.
    """
    from stillroom.serving.server import serve_in_background

    return serve_in_background(str(bundle), port)


def inspect(
    model: str | Path,
    text: str | None = None,
    pair: str | None = None,
    *,
    against: str | Path | None = None,
    word: str | None = None,
    corpus: str | Path | Iterable[str | Path] = (),
    columns: list[str] | None = None,
    encoding: str | None = None,
    top: int = 5,
) -> "Inspection":
    """Compute a model's tokens, predictions, attention and word senses. The result displays in a notebook.

    Args:
        model: A model directory, a bundle or a Hub name.
        text: The text to inspect. A `[MASK]` in it is filled in.
        pair: The second text, for a model that takes pairs.
        against: Another model, shown beside the first.
        word: A word whose senses and nearest occurrences are shown.
        corpus: The files in which to find `word`. Defaults to the corpus of the model's run.
        columns: The text columns of `corpus`.
        encoding: The encoding of `corpus`. Defaults to UTF-8.
        top: The number of tokens, labels and occurrences to show.
    """
    from stillroom.inspection.api import inspect_models

    model_names = [str(name) for name in (model, against) if name]
    return inspect_models(model_names, text, pair, word, _list_strings(corpus), columns, top, encoding)


def evaluate(
    model: str | Path,
    new_model: str | Path | None = None,
    *,
    data: str | Path | Iterable[str | Path],
    by: str | list[str] | None = None,
    text: str | list[str] | None = None,
    pair: str | list[str] | None = None,
    label: str | list[str] | None = None,
    kind: str | None = None,
    names: list[str] | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> "Evaluation":
    """Score a model, or compare two on the same examples. The result displays in a notebook.

    Args:
        model: A model directory, a bundle or a Hub name.
        new_model: A model to compare with `model`. The result's `is_regression` is whether it is significantly worse.
        data: Files, directories or globs with labelled examples, or with plain text for a language model.
        by: Columns by whose values the score is broken down.
        text: The text columns. Default: those of each model's training.
        pair: The columns of the second text. Default: as in training.
        label: The label's column, or a 0/1 column for each label. Default: the column with the model's labels.
        kind: A task type that specializes the model's, such as `rerank` for a cross-encoder. Default: as in training.
        names: The names of the labels 0, 1 and so on. Default: the labels of `model`.
        separator: The separator between several labels in a cell.
        encoding: The encoding of `data`. Defaults to UTF-8.
    """
    from stillroom.evaluation.api import evaluate_models
    from stillroom.evaluation.settings import DataOptions

    text_columns, pair_columns, label_columns = (_list_strings(value) or None for value in (text, pair, label))
    options = DataOptions(
        _list_strings(data), _list_strings(by), text_columns, pair_columns, label_columns, names, separator, encoding
    )
    return evaluate_models([str(name) for name in (model, new_model) if name is not None], options, kind)


def suggest_labels(
    model: str | Path,
    files: str | Path | Iterable[str | Path],
    count: int = 100,
    output: str | Path | None = None,
    *,
    exclude: str | Path | Iterable[str | Path] = (),
    text: str | list[str] | None = None,
    pair: str | list[str] | None = None,
    keep: str | list[str] | None = None,
    label: str | None = None,
    encoding: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Pick the unlabelled texts that are most worth labelling. The result lists them under `suggestions`.

    Args:
        model: A model directory, a bundle or a Hub name. Before there are labels, use an embedding model.
        files: Files, directories or globs with unlabelled texts.
        count: The number of texts to pick.
        output: A table to write, or a .json file for Label Studio.
        exclude: Files with texts that are already labelled, besides those of the model's run.
        text: The text columns. Default: as in training.
        pair: The columns of the second text. Default: as in training.
        keep: Columns to copy, such as an id.
        label: The name of the empty column to fill in. Default: as in training.
        encoding: The encoding of the files. Defaults to UTF-8.
        seed: Seeds the clustering.
    """
    from stillroom.inference.prediction_rows import ColumnSelection
    from stillroom.labelling import suggestion

    request = suggestion.SuggestionRequest(
        str(model),
        _list_strings(files),
        count,
        Path(output) if output else None,
        ColumnSelection(_list_strings(text) or None, _list_strings(pair) or None, _list_strings(keep)),
        _list_strings(exclude),
        label,
        encoding,
        seed,
    )
    return suggestion.suggest_labels(request)


def audit_labels(
    recipe: str | Path | dict[str, Any],
    overrides: Iterable[str] = (),
    *,
    output: str | Path | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Rank the labels of a recipe's `task.train` by how likely they are to be wrong. The result lists `suspects`.

    Args:
        recipe: The path of a YAML file, or its contents as a dict.
        overrides: Strings of the form `key.path=value`.
        output: A table or a JSON file to write.
        count: The number of rows. Default: all whose out-of-fold prediction differs from the label.
    """
    from stillroom.pipeline.recipe import load_recipe

    validated_recipe = load_recipe(recipe, overrides)  # first, so that an error is reported before the slow imports
    from stillroom.labelling import audit

    return audit.audit_labels(validated_recipe, Path(output) if output else None, count)
