"""From scratch on Ubuntu chat, the time to the loss that run_mlm.py's Trainer reaches in 20 minutes."""

import json
import math
import tempfile
import time

import torch
from transformers import BertConfig, BertForMaskedLM

from benchmarks.results import BenchmarkResult, measure_in_subprocess, read_metric_rows, run_recipe
from benchmarks.trainer_peer import make_trainer
from stillroom.common.storage import StoragePath
from stillroom.models.batch import MaskedBatch
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo
from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective
from stillroom.training.objective import BuildContext

CASES = ["ubuntu_irc"]
PEER_SECONDS = 1200
PEER_LEARNING_RATES = (5e-4, 1e-3, 2e-3)
BATCH_TOKENS = 2048
MASK_RATE = 0.15
STEP_COUNTS = (200, 250, 300, 360, 430, 520, 620, 750, 900, 1100, 1400, 2000)
MODEL = {"architecture": "modernbert", "layers": 4, "hidden": 256, "intermediate": 683}  # the peer's parameter count


def build_recipe(context):
    """Return the recipe for `context`, without its `pretrain` section."""
    corpus = {"files": str(context.data_directory / "ubuntu_irc"), "document": "line", "max_length": 128}
    return {"output": str(context.output_directory / "chat"), "model": MODEL, "corpus": corpus}


def build_peer_config(corpus_directory):
    """Return the config of the peer's BERT, with the vocabulary in `corpus_directory`."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    vocab_size = VocabularyInfo(corpus_directory / "tokenizer").size
    return BertConfig(vocab_size=vocab_size, **sizes, max_position_embeddings=128)


def measure_peer_steps(context):
    """Return how many steps the Trainer takes in `PEER_SECONDS` on the corpus of `context`, in its fastest mode."""
    run_directory, cache_path = context.output_directory / "chat", context.output_directory / "chat-peer-steps.json"
    if not cache_path.exists():
        run_recipe(build_recipe(context), "--until", "corpus")
        build_peer_config(run_directory / "corpus").save_pretrained(run_directory / "peer")
        tokens_per_second, _ = measure_in_subprocess(
            "trainer_peer",
            corpus=run_directory / "corpus",
            model=run_directory / "peer",
            mode="length-grouped",
            steps=53,  # length grouping cycles from long to short sequences every 50 steps
            batch_tokens=BATCH_TOKENS,
            mask_rate=MASK_RATE,
        )
        cache_path.write_text(str(round(PEER_SECONDS * tokens_per_second / BATCH_TOKENS)))
    return int(cache_path.read_text())


def measure_peer_loss(context, learning_rate):
    """Return the held-out loss after training at `learning_rate` with the Trainer's sampler, masks and schedule.

    This run is not timed, so it uses Stillroom's faster forward pass.
    """
    corpus_directory = context.output_directory / "chat/corpus"
    cache_path = context.output_directory / f"chat-peer-{learning_rate}.json"
    if cache_path.exists():
        return json.loads(cache_path.read_text())
    steps = measure_peer_steps(context)
    torch.manual_seed(0)
    model = BertForMaskedLM(build_peer_config(corpus_directory))
    corpus = StoragePath.parse(corpus_directory)
    objective = LanguageModelingObjective(model, corpus / "tokenizer", BuildContext(torch.device("cpu"), True))

    def compute_loss(_model, inputs, **_):
        is_real = inputs["attention_mask"].bool()
        ids, labels = (inputs[key][is_real].numpy() for key in ("input_ids", "labels"))
        positions = (labels >= 0).nonzero()[0]
        batch = MaskedBatch(ids, is_real.sum(1).numpy(), positions, labels[positions], len(ids))
        return objective(batch)["loss"] / len(positions)

    with tempfile.TemporaryDirectory() as directory:
        options = {"max_steps": steps, "learning_rate": learning_rate, "warmup_steps": math.ceil(0.06 * steps)}
        trainer = make_trainer(model, str(corpus), "length-grouped", BATCH_TOKENS, MASK_RATE, directory, **options)
        trainer.compute_loss = compute_loss
        trainer.train()
    source = MaskedBatches(
        corpus, seed=0, batch_tokens=BATCH_TOKENS, mask_rate=MASK_RATE, whole_words=False, eval_tokens=32768
    )
    batches = list(source.get_evaluation_batches(0, 1, BATCH_TOKENS)["eval"])
    with torch.no_grad():
        loss_sum = sum(objective.eval()(batch)["loss"].item() for batch in batches)
    loss = loss_sum / sum(len(batch.target_positions) for batch in batches)
    cache_path.write_text(json.dumps(loss))
    return loss


def generate_results(context, _case):
    """Yield the time of the shortest run in `STEP_COUNTS` that reaches the peer's best loss in `context`."""
    target_loss, learning_rate = min((measure_peer_loss(context, rate), rate) for rate in PEER_LEARNING_RATES)
    stage_directory = context.output_directory / "chat/pretrain"
    for steps in STEP_COUNTS:
        start = time.perf_counter()
        pretrain = {"steps": steps, "batch_tokens": BATCH_TOKENS, "eval_every": steps}
        StoragePath.parse(stage_directory).delete()
        run_recipe(build_recipe(context) | {"pretrain": pretrain}, "--until", "pretrain")
        seconds, loss = time.perf_counter() - start, read_metric_rows(stage_directory)[-1]["eval/loss"]
        print(f"{steps} steps: {loss:.3f} in {seconds:.0f} s", flush=True)
        if loss <= target_loss:
            metric_name = "From scratch to a held-out loss, ubuntu_irc"
            peer_name = f"Trainer at {learning_rate:g}, which reaches {target_loss:.2f} to our {loss:.2f}"
            yield BenchmarkResult.from_durations(metric_name, seconds, PEER_SECONDS, peer_name, 10)
            return
