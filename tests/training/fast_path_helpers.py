"""Jobs for every objective, for the CPU and GPU tests of the fast path."""

from stillroom.models.architectures import PACKED_ARCHITECTURES
from testing import synthetic
from tests import synthetic_data

FAST_MODEL_TYPES = [name for name, spec in PACKED_ARCHITECTURES.items() if not spec.has_attention_bias]
LANGUAGE_MODEL_CASES = [*(f"pretrain-{model_type}" for model_type in FAST_MODEL_TYPES), "pairs", "distill"]
TASK_CASES = ["finetune-one", "finetune-several", "finetune-tag", "finetune-answer", "finetune-embed", "student-one"]
UNALIGNED_VOCAB_SIZE = 70


def make_job(case, directory, steps, dropout=0.0):
    """Return a job of `steps` uneven batches in `directory`, for one of `LANGUAGE_MODEL_CASES` or `TASK_CASES`."""
    directory.mkdir(exist_ok=True)
    objective, _, variant = case.partition("-")
    settings = {"steps": steps, "eval_every": steps, "learning_rate": 3e-4, "dropout": dropout}
    if case in TASK_CASES:
        task = synthetic_data.make_task_section(variant, directory) | settings
        if objective == "finetune":
            return synthetic_data.begin_stage(synthetic_data.make_pipeline(directory, task), "finetune")
        synthetic_data.make_task_model(directory / "bert", "bert", "classify")
        task = {"kind": "classify", "train": task["train"], "finetune": False}
        pipeline = synthetic_data.make_pipeline(directory, task, distill=settings | {"student": {"layers": 1}})
        synthetic_data.train_stage(pipeline, "finetune")
        return synthetic_data.begin_stage(pipeline, "distill")
    corpus = synthetic.write_corpus(directory / "corpus", vocab_size=UNALIGNED_VOCAB_SIZE)
    hf_model = synthetic.make_hf_model(variant or "bert", vocab_size=UNALIGNED_VOCAB_SIZE, initializer_range=0.1)
    model, settings = synthetic.write_model(directory / "model", hf_model), settings | {"batch_tokens": 180}
    if objective == "distill":
        settings |= {"student": {"layers": 1}, "losses": {"relations": 1}}
        return synthetic.make_distill_job(directory / "run", corpus, model, **settings)
    if objective == "pairs":
        settings |= {"pairs": "order"}
    return synthetic.make_pretrain_job(directory / "run", corpus, model, **settings)
