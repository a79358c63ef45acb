"""The workload of language-model distillation. The driver imports this module, so torch is imported lazily."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stillroom.common.node_cache import open_local_copy
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.distill.config import DistillConfig
from stillroom.distill.settings import StudentSettings
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pretrain.objectives.workload import MlmDataSpec

if TYPE_CHECKING:
    from stillroom.distill.importance import ImportanceScores
    from stillroom.models.encoder import PackedEncoder
    from stillroom.training.objective import BuildContext, Objective

CALIBRATION_BATCH_COUNT = 4
MIN_CALIBRATION_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class DistillWorkload:
    """Distills `teacher` into `student` on the corpus in `data`."""

    data: MlmDataSpec
    config: DistillConfig
    teacher: ModelSource
    teacher_dimensions: ModelDimensions
    student: ModelSource | StudentSettings
    student_dimensions: ModelDimensions

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The student's requirements plus the frozen teacher's weights, logits and forward pass."""
        predicted_fraction, length = self.data.predicted_fraction, self.data.typical_length
        student = self.student_dimensions.estimate_resources(predicted_fraction, length)
        teacher_flops = self.teacher_dimensions.estimate_forward_flops(predicted_fraction, length)
        return replace(
            student,
            frozen_parameter_count=self.teacher_dimensions.parameter_count,
            scratch_element_count=2 * student.scratch_element_count,
            flops_per_token=student.flops_per_token + teacher_flops,
        )

    def build_objective(self, context: "BuildContext") -> "Objective[Any]":
        """Load both models on `context.device`, and prune the teacher into the student when a run starts."""
        import torch

        from stillroom.distill.depth_pruning import initialize_by_depth
        from stillroom.distill.objective import DistillObjective
        from stillroom.distill.pruning import initialize_from_teacher
        from stillroom.models.encoder import PackedEncoder, TokenEncoder
        from stillroom.models.model_io import build_config, load_model
        from stillroom.pretrain.objectives.initialization import create_initial_model

        student_source = self.student if isinstance(self.student, ModelSource) else None
        with open_local_copy(self.data.tokenizer) as tokenizer:
            teacher_config = build_config(self.teacher, self.teacher_dimensions, tokenizer, dropout=None)
            hf_teacher, has_teacher_head = load_model(self.teacher, teacher_config, tokenizer)
            student_config = build_config(
                student_source or self.teacher, self.student_dimensions, tokenizer, self.config.dropout_override
            )
            student, _ = create_initial_model(student_source, student_config, tokenizer, context)
        teacher = TokenEncoder.from_model(hf_teacher, context.device)
        teacher.to(context.device).eval().requires_grad_(False)
        channels = torch.arange(self.student_dimensions.hidden)
        if isinstance(self.student, StudentSettings) and self.student.start != "random":
            if not isinstance(teacher, PackedEncoder):
                initialize_by_depth(student, hf_teacher)  # on every rank, because it also copies buffers
            elif context.should_load_weights:
                importance, keep_first = self._measure_importance(teacher), self.student.keep == "first"
                channels = initialize_from_teacher(student, self.student_dimensions, teacher, importance, keep_first)
        return DistillObjective(student, teacher, channels, self.config, self.data.tokenizer, context, has_teacher_head)

    def _measure_importance(self, teacher: "PackedEncoder") -> "ImportanceScores":
        from stillroom.distill.importance import measure_importance

        batch_tokens = max(MIN_CALIBRATION_BATCH_TOKENS, self.data.max_sequence_length)
        batch_source = replace(self.data, batch_tokens=batch_tokens).build_batch_source()
        steps = range(1, CALIBRATION_BATCH_COUNT + 1)
        return measure_importance(teacher, (batch_source.get_training_batch(step, 0, 1) for step in steps))
