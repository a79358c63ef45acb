"""The stage that exports the run's final model as a bundle."""

import logging
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from stillroom.common.errors import UserError
from stillroom.common.run_layout import DRAFT_PREFIX
from stillroom.export.settings import ExportSettings
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stages.base import DirectoryStage, Executor, RunResult
from stillroom.pipeline.stages.corpus import CorpusStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pipeline.task_data import TaskData
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.dataset import load_examples
from stillroom.tasks.examples import Example

if TYPE_CHECKING:
    from stillroom.inference.predictor import Predictor

logger = logging.getLogger(__name__)

MAX_CORPUS_PARITY_TEXTS = 1000


@dataclass
class ExportStage(DirectoryStage):
    """Writes the bundle. Parity is checked on validation examples, so that the report's test examples stay unseen."""

    executor = Executor.DRIVER

    settings: ExportSettings
    source_stage: TrainingStage[Any] | None
    """The stage whose model is exported. If it is None, the recipe's model is exported."""
    corpus: CorpusStage | None
    task_data: TaskData | None

    def run(self, context: RunContext) -> None:
        """Export, quantize and validate the model. `context` is not used."""
        from stillroom.export.bundle_writer import write_bundle
        from stillroom.inference.loading import load_predictor
        from stillroom.pipeline.model_export import build_fallback_examples, split_calibration_examples

        source = self.source_stage.model if self.source_stage else self.inputs.model
        if source is None:
            raise UserError("`export` has no model: name a `model`, or add a `pretrain` or `task` section")
        model = load_predictor(source.pinned_name)
        parity_examples, calibration_examples = self._select_examples(model)
        if uses_docstrings := not parity_examples:
            parity_examples, calibration_examples = split_calibration_examples(build_fallback_examples(model))
        self.directory.clear()
        self.directory.begin(self.settings.model_dump(mode="json"))
        draft = self.output_directory / f"{DRAFT_PREFIX}bundle"
        with draft.stage_for_write() as directory:
            write_bundle(model, parity_examples, calibration_examples, self.settings, directory, uses_docstrings)
        draft.copy_to(self.output_directory)
        self.directory.finish()
        logger.info(f"the bundle is in {self.output_directory}. Next: stillroom serve {self.output_directory}")

    def add_to_result(self, result: RunResult) -> RunResult:
        """Add the bundle's directory to `result`."""
        return replace(result, models=result.models | {self.name: self.output_directory.uri})

    def _select_examples(self, model: "Predictor") -> tuple[list[Example], list[Example]]:
        """Return parity and calibration examples from the task, else the corpus. Both are empty without either."""
        from stillroom.export.bundle_writer import MAX_CALIBRATION_EXAMPLES, build_examples_from_texts

        parity_examples: list[Example] = []
        calibration_examples: list[Example] = []
        if self.task_data and self.source_stage:
            parity_examples, calibration_examples = self.task_data.dataset.validation, self.task_data.dataset.train
            # Without labelled validation examples, distillation holds out unlabelled ones.
            stored_validation = self.source_stage.output_directory / "input/validation.jsonl"
            if not parity_examples and stored_validation.exists():
                parity_examples = load_examples(stored_validation)
            if not parity_examples:  # a model that trained on every example
                parity_examples = [example._replace(label=None) for example in calibration_examples]
        if self.corpus and not parity_examples:
            texts = read_corpus_texts(self.corpus.output_directory, split="heldout")
            parity_examples = build_examples_from_texts([*islice(texts, MAX_CORPUS_PARITY_TEXTS)], model.task)
        if self.corpus and not calibration_examples:
            texts = read_corpus_texts(self.corpus.output_directory, split="train")
            calibration_texts = [*islice(texts, MAX_CALIBRATION_EXAMPLES)]
            calibration_examples = build_examples_from_texts(calibration_texts, model.task)
        return parity_examples, calibration_examples or parity_examples
