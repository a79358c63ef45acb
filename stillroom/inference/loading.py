"""Loads a model directory, a bundle or a Hub model. A local bundle needs only the light install."""

from pathlib import Path

from stillroom.common.errors import UserError
from stillroom.inference.bundle import is_bundle, load_bundle
from stillroom.inference.predictor import Predictor
from stillroom.inference.sampling import SamplingSettings


def load_predictor(
    model: str | Path,
    bundles_only: bool = False,
    sampling: SamplingSettings | None = None,
    prompt_name: str | None = None,
) -> Predictor:
    """Load `model`, which is a path, a URI or a Hub name.

    `bundles_only` rejects anything but a bundle. `sampling` is accepted only for a decoder, and `prompt_name`,
    which replaces the default prompt, only for an embedding model.
    """
    predictor = _load_from_source(str(model), bundles_only, sampling or SamplingSettings())
    if sampling and not predictor.task.is_causal:
        raise UserError(f"{model} is not a decoder, so temperature, top_k, max_new_tokens and seed do not apply")
    if prompt_name is not None:
        predictor.task.select_prompt(prompt_name)
    return predictor


def _load_from_source(model_name: str, bundles_only: bool, sampling: SamplingSettings) -> Predictor:
    local_path = Path(model_name).expanduser()
    if is_bundle(local_path):
        return load_bundle(local_path, model_name)
    if bundles_only and "://" not in model_name:
        raise UserError(
            f"{model_name} is not a bundle (a directory with model.onnx). Create one with `stillroom export`"
        )
    from stillroom.models.source import ModelSource

    with ModelSource.from_name(model_name).open_directory(include_weights=True) as directory:
        if is_bundle(directory) or bundles_only:
            return load_bundle(directory, model_name)
        from stillroom.inference.torch_backend import load_model_directory

        return load_model_directory(directory, model_name, sampling)
