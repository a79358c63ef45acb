"""Read-only access to what a run's stages have written."""

from dataclasses import dataclass
from typing import Any

from stillroom.common.storage import StoragePath
from stillroom.models.source import ModelSource
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import StageDirectory


@dataclass(frozen=True)
class RunArtifacts:
    """The input of the report: the recipe and the directory of each finished stage."""

    recipe: Recipe
    inputs: Inputs
    output: StoragePath
    stage_directories: dict[str, StageDirectory]

    def get_model(self, stage_name: str) -> ModelSource:
        """Return the model that the training stage `stage_name` wrote."""
        return ModelSource((self.output / stage_name / "model").uri)

    def get_finish_time(self, stage_name: str) -> float:
        """Return the Unix time at which the stage `stage_name` finished."""
        return self.stage_directories[stage_name].read_finish_time()

    def read_bundle_metadata(self) -> dict[str, Any]:
        """Return the exported bundle's size in bytes, its precision and the matrices that stayed in float."""
        return read_bundle_metadata(self.output / "export")


def read_bundle_metadata(bundle_directory: StoragePath) -> dict[str, Any]:
    """Return the size in bytes of the bundle in `bundle_directory`, its precision and its float matrices."""
    from stillroom.inference.bundle import BUNDLE_CONFIG_KEY

    metadata = (bundle_directory / "config.json").read_json()[BUNDLE_CONFIG_KEY]
    size_bytes = sum((bundle_directory / name).get_info().size for name in metadata["sha256"])
    return {"bytes": size_bytes, "precision": metadata["precision"], "float_matrices": metadata["float_matrices"]}
