"""Chooses a task's student for a target speedup: the model to prune, and its dimensions, by measured latency."""

import logging
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.distill.settings import SMALL_MODEL, StudentSettings
from stillroom.distill.speed import estimate_latency
from stillroom.distill.student import has_same_vocabulary
from stillroom.distill.tasks.shapes import select_pruned_dimensions
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.stages.finetune import FinetuneStage
from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles
from stillroom.tasks.examples import Example

logger = logging.getLogger(__name__)

DEFAULT_SPEEDUP = 4
DEFAULT_CLASSIFIER_SPEEDUP = 20
SMALLEST_DEFAULT_SIZES = {"layers": 4, "hidden": 384, "heads": 12, "intermediate": 384}
"""A default student need not be faster than a BERT of these sizes: it would save little time and lose quality."""
SPEEDUP_MARGIN = 1.04
"""Allows for the noise between this measurement and the report's."""
SPEEDUP_TOLERANCE = 1.1
MAX_MEASUREMENTS = 5
MIN_MEASURED_LAYER_PARAMETERS = 1e6
"""The latency of a smaller teacher is mostly overhead, so its measurement would be mostly noise."""
MIN_LAYER_PARAMETERS_FOR_SMALL_MODEL = 3e7
MAX_UNUSED_BUDGET_RATIO = 1.25
MAX_TOKEN_COUNT_RATIO = 1.1
MAX_UNKNOWN_TOKEN_FRACTION = 0.005
SAMPLE_SIZE = 500
SIZE_KEYS = ("layers", "hidden", "heads", "intermediate", "active_heads")


@dataclass(frozen=True)
class StudentPlan:
    """A student's dimensions, and the model that it is pruned from."""

    dimensions: ModelDimensions
    source: ModelSource | None
    """None for the teacher."""

    def to_stored(self) -> dict[str, Any]:
        """Return the value of `distill.student` that describes this student."""
        start = self.source.pinned_name if self.source else "teacher"
        return {key: getattr(self.dimensions, key) for key in SIZE_KEYS} | {"start": start}


@dataclass
class StudentSearch:
    """Searches the prunings of `start`, or else of `teacher` or a small model, for the task's `examples`."""

    teacher: FinetuneStage
    settings: StudentSettings
    start: ModelSource | None
    examples: list[Example]

    def estimate_latency(self, dimensions: ModelDimensions) -> float:
        """Estimate the latency of a model with `dimensions` for one of the examples, in arbitrary units."""
        return estimate_latency(dimensions, self._mean_length, self.teacher.task.is_first_token_classifier)

    def select_plan(self, max_latency: float) -> StudentPlan:
        """Return the best student whose estimated latency is at most `max_latency`, or else the fastest."""
        source = self.start
        if small_model := self._small_model:
            small_latency = self.estimate_latency(self.get_source_dimensions(small_model))
            source = small_model if max_latency <= MAX_UNUSED_BUDGET_RATIO * small_latency else None
        dimensions = select_pruned_dimensions(self.get_source_dimensions(source), max_latency, self.estimate_latency)
        return StudentPlan(dimensions, source)

    def estimate_plan(self) -> StudentPlan:
        """Return the student for the target speedup according to the latency model, which needs no trained teacher."""
        teacher_latency = self.estimate_latency(self.teacher.dimensions)
        plan = self.select_plan(max(teacher_latency / self._target_speedup, self._min_latency))
        speedup = teacher_latency / self.estimate_latency(plan.dimensions)
        if self.settings.speedup and speedup < self.settings.speedup:
            raise UserError(f"distill.student.speedup: no student of this teacher is over {speedup:.0f}x faster")
        return plan

    def measure_plan(self) -> StudentPlan:
        """Time the trained teacher and some candidates on this machine, and return the best that is fast enough."""
        plan, target = self.estimate_plan(), self._target_speedup * SPEEDUP_MARGIN
        if self.teacher.dimensions.layer_parameter_count < MIN_MEASURED_LAYER_PARAMETERS:
            return plan
        teacher_latency_ms = self._measure_latency_ms(self.teacher.model.name)
        speedups: dict[StudentPlan, float] = {}
        while plan not in speedups and len(speedups) < MAX_MEASUREMENTS:
            speedups[plan] = teacher_latency_ms / self._measure_candidate_ms(plan)
            if target <= speedups[plan] <= target * SPEEDUP_TOLERANCE:
                break
            latency = self.estimate_latency(plan.dimensions) * speedups[plan] / target / SPEEDUP_TOLERANCE**0.25
            plan = self.select_plan(max(latency, self._min_latency))
        fastest = min(speedups, key=lambda plan: self.estimate_latency(plan.dimensions))
        feasible = [plan for plan, speedup in speedups.items() if speedup >= target]
        plan = max(feasible, key=lambda plan: self.estimate_latency(plan.dimensions), default=fastest)
        logger.info(f"timed {len(speedups)} candidates; the student is {speedups[plan]:.1f}x as fast as the teacher")
        if self.settings.speedup and speedups[plan] < self.settings.speedup:
            logger.warning(f"No candidate reached distill.student.speedup={self.settings.speedup:g} on this machine")
        return plan

    def get_source_dimensions(self, source: ModelSource | None) -> ModelDimensions:
        """Return the dimensions of `source`, or of the teacher if it is None."""
        return ModelDimensions.from_source(source) if source else self.teacher.dimensions

    @property
    def _target_speedup(self) -> float:
        default = DEFAULT_CLASSIFIER_SPEEDUP if self.teacher.task.is_first_token_classifier else DEFAULT_SPEEDUP
        return self.settings.speedup or default

    @property
    def _min_latency(self) -> float:
        """The lower bound of a default student's budget. A teacher that is small already keeps half its layers."""
        if self.settings.speedup:
            return 0
        teacher = self.teacher.dimensions
        smallest = replace(teacher, model_type="bert", **SMALLEST_DEFAULT_SIZES)  # type: ignore[arg-type]
        return min(map(self.estimate_latency, (smallest, replace(teacher, layers=max(1, teacher.layers // 2)))))

    @cached_property
    def _mean_length(self) -> float:
        """A bi-encoder is timed on its queries."""
        task = self.teacher.task
        lengths = [
            len(window.ids)
            for windows in task.encode(self.examples[:SAMPLE_SIZE])
            for window in windows[: 1 if task.is_bi_encoder else None]
        ]
        return sum(lengths) / len(lengths)

    @cached_property
    def _small_model(self) -> ModelSource | None:
        """The small pretrained model, if it is available, is far smaller than the teacher and can read the examples."""
        teacher, task = self.teacher, self.teacher.task
        is_large = teacher.dimensions.layer_parameter_count >= MIN_LAYER_PARAMETERS_FOR_SMALL_MODEL
        if not (self.settings.start == "auto" and is_large):
            return None
        try:
            model = ModelSource.from_name(SMALL_MODEL)
            max_length = ModelDimensions.from_source(model).max_length  # Also downloads the tokenizer.
        except (UserError, OSError) as error:
            logger.info(f"the student is pruned from the teacher, because {error}")
            return None
        if task.config.max_length > max_length:
            return None
        if task.output_level == "token":  # The model is uncased, and a cased teacher's tags depend on case.
            return model if has_same_vocabulary(model, teacher.inputs.tokenizer) else None
        texts = [text[:2000] for example in self.examples[:SAMPLE_SIZE] for text in example.texts]
        with model.open_directory() as directory:
            files = TokenizerFiles.from_directory(directory, model.name)
        ids = [token_id for encoding in files.tokenizer.encode_batch_fast(texts) for token_id in encoding.ids]
        unknown_count = ids.count(cast(int, files.tokenizer.token_to_id(files.special_tokens["unk_token"])))
        max_token_count = MAX_TOKEN_COUNT_RATIO * sum(map(len, task.tokenizer.encode_batch_fast(texts)))
        return model if len(ids) <= max_token_count and unknown_count <= MAX_UNKNOWN_TOKEN_FRACTION * len(ids) else None

    def _measure_candidate_ms(self, plan: StudentPlan) -> float:
        """Time a model with random weights and the teacher's tokenizer."""
        from stillroom.distill.tasks.initialization import create_random_student
        from stillroom.tasks.task_model_io import save_task_model

        teacher = self.teacher
        dimensions = plan.dimensions.with_vocab_size(teacher.dimensions.vocab_size)
        with tempfile.TemporaryDirectory() as directory, open_local_copy(teacher.tokenizer_directory) as tokenizer:
            model = create_random_student(plan.source or teacher.model, dimensions, teacher.task, tokenizer, None)
            save_task_model(model, teacher.task.config, tokenizer, Path(directory))
            return self._measure_latency_ms(directory)

    def _measure_latency_ms(self, model_name: str) -> float:
        from stillroom.inference.loading import load_predictor
        from stillroom.report.measurement import measure_model_cost

        return float(measure_model_cost(load_predictor(model_name), self.examples)["latency_ms"])
