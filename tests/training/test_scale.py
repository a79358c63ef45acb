"""Memory use does not grow with the corpus, and stays within each device for large models."""

import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillroom.models.dimensions import ModelDimensions
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.training.execution_plan import USABLE_MEMORY_FRACTION, choose_execution_plan
from stillroom.training.memory import get_peak_memory_bytes
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, run_distributed
from testing.synthetic import write_repeated_corpus


def test_batching_memory_is_independent_of_document_count(tmp_path):
    peak_bytes = []
    for document_count in (10**6, 10**8):
        corpus = write_repeated_corpus(tmp_path / str(document_count), document_count)
        tracemalloc.start()
        batches = MaskedBatches(corpus, seed=0, batch_tokens=4096, mask_rate=0.3, whole_words=False, eval_tokens=1)
        assert batches.get_training_batch(10**7, 0, 1).token_count == pytest.approx(4096, abs=60)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 8e6


def measure_memory_growth_until_initialization(job):
    import deepspeed

    initial_peak_bytes, initialize, growth_bytes = get_peak_memory_bytes("cpu"), deepspeed.initialize, []

    def measure_and_initialize(**options):
        growth_bytes.append(get_peak_memory_bytes("cpu") - initial_peak_bytes)
        return initialize(**options)

    deepspeed.initialize = measure_and_initialize
    run_worker(replace(job, compute=ComputeSettings(zero=3)), RecordingChannel())
    return growth_bytes[0]


@pytest.mark.slow
def test_only_rank_0_holds_full_model_under_zero_3(make_job):
    dimensions = ModelDimensions("bert", 10, 1024, 16, 4096, 64, 64, False)
    model_bytes = 4 * dimensions.parameter_count
    job = make_job(model=dimensions, steps=1, eval_tokens=1)
    main_rank_growth, *other_growths = run_distributed(4, measure_memory_growth_until_initialization, job)
    assert main_rank_growth > model_bytes
    assert max(other_growths) < 0.6 * model_bytes
    assert (job.directory / "model/model.safetensors").get_info().size > model_bytes


@given(st.integers(1, 48), st.sampled_from([256, 768, 2048]), st.integers(1, 256), st.integers(1024, 1 << 22))
def test_default_plan_fits_memory_and_covers_batch(layer_count, hidden_size, world_size, batch_tokens):
    dimensions = ModelDimensions("bert", layer_count, hidden_size, 4, 4 * hidden_size, 50000, 1024, False)
    estimate = dimensions.estimate_resources(0.3, 500)
    plan = choose_execution_plan(
        estimate,
        ComputeSettings(),
        device="cuda",
        memory_bytes=80e9,
        has_bf16=True,
        world_size=world_size,
        batch_tokens=batch_tokens,
        max_sequence_length=1024,
    )
    assert plan.estimate_peak_bytes(estimate) <= 80e9 * USABLE_MEMORY_FRACTION
    micro_batch_count = plan.accumulation_steps * world_size
    assert 0 <= plan.micro_batch_tokens * micro_batch_count - batch_tokens < micro_batch_count
