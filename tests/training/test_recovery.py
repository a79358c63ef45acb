"""Failure classification and the recovery that follows, without Ray."""

import errno
from dataclasses import replace

import pytest
import torch
from torch.distributed import DistBackendError

from stillroom.common.errors import NonRetryableError, RunError
from stillroom.training.divergence import DivergenceError, PlateauError
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.failures import MAX_SUMMARY_CHARACTERS, WorkersLostError, describe_error, find_root_cause_rank
from stillroom.training.job import TrainingStarted
from stillroom.training.recovery import MAX_CONSECUTIVE_FAILURES, RecoveryPolicy

PLAN = ExecutionPlan("cuda", 2, True, 1, False, False, accumulation_steps=1, micro_batch_tokens=200)
CUDA_ADVICE = """
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."""
NCCL_PREFIX = """NCCL error in: NCCLUtils.cpp:94, unhandled cuda error (run with NCCL_DEBUG=INFO for details)
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
"""


def make_cuda_error(cause):
    return torch.AcceleratorError(f"CUDA error: {cause}{CUDA_ADVICE}")


def make_nccl_error(cause):
    return DistBackendError(NCCL_PREFIX + cause)


@pytest.fixture
def policy(make_job):
    policy = RecoveryPolicy(replace(make_job(), chance_level_loss=1.0))
    policy.record_start(TrainingStarted(0, PLAN))
    return policy


@pytest.mark.parametrize(
    ("make_error", "cause"),
    [
        (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 GiB"),
        (make_cuda_error, "out of memory"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        (RuntimeError, "Triton Error [CUDA]: out of memory"),
        (Exception, "backend='inductor' raised: CUDA_ERROR_OUT_OF_MEMORY"),
        (make_nccl_error, "Cuda failure 2 'out of memory'"),
        (make_nccl_error, "Failed to CUDA calloc 10485760 bytes"),
        (RuntimeError, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        (MemoryError, "Unable to allocate 8 GiB"),
    ],
)
def test_out_of_memory_halves_micro_batch_and_names_cause(policy, caplog, make_error, cause):
    assert policy.handle_error(make_error(cause)) == 0
    assert policy.build_next_job().compute.micro_batch_tokens == 100
    assert "compute.micro_batch_tokens=100" in caplog.messages[-1] and cause in caplog.messages[-1]


@pytest.mark.parametrize(
    ("make_error", "cause"),
    [
        (make_cuda_error, "unspecified launch failure"),
        (make_cuda_error, "uncorrectable NVLink error detected during the execution"),
        (make_cuda_error, "Invalid access of peer GPU memory over nvlink or a hardware error"),
        (make_cuda_error, "uncorrectable ECC error encountered"),
        (make_cuda_error, "CUDA-capable device(s) is/are busy or unavailable"),
        (RuntimeError, "Triton Error [CUDA]: unspecified launch failure"),
        (make_nccl_error, "socketProgress: Connection closed by remote peer"),
        (RuntimeError, "[gloo/transport/tcp/pair.cc:547] Read error: Connection reset by peer"),
        (OSError, "AWS Error NETWORK_CONNECTION during PutObject"),
        (OSError, "503 Server Error: Service Unavailable"),
        (WorkersLostError, "rank 3 on gpu-7 died: the node is running out of memory"),
    ],
)
def test_transient_error_restarts_unchanged_and_names_cause(policy, caplog, make_error, cause):
    compute = policy.build_next_job().compute
    policy.handle_error(make_error(cause))
    next_job = policy.build_next_job()
    assert (next_job.compute, next_job.restart_count) == (compute, 1)
    [message] = caplog.messages
    assert message.startswith("Restarting") and cause in message
    assert "\n" not in message and "CUDA_LAUNCH_BLOCKING" not in message


@pytest.mark.parametrize(
    "error",
    [
        OSError("AWS Error ACCESS_DENIED during PutObject"),
        OSError("google::cloud::Status(PERMISSION_DENIED)"),
        OSError("401 Client Error. Repository Not Found"),
        OSError(errno.ENOSPC, "No space left on device"),
        make_cuda_error("an illegal memory access was encountered"),
        make_nccl_error("Cuda failure 710 'device-side assert triggered'"),
        RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"),
        KeyError("labels"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_permanent_error_ends_run(policy, error):
    with pytest.raises(RunError, match=f"A worker failed with {type(error).__name__}"):
        policy.handle_error(error)


def test_repeated_out_of_memory_ends_with_activation_checkpointing_and_then_fails(policy):
    attempted_settings = []
    with pytest.raises(NonRetryableError, match=r"Out of memory: .*CUDA error.*compute\.zero"):
        for _ in range(9):
            policy.handle_error(make_cuda_error("out of memory"))
            compute = policy.build_next_job().compute
            attempted_settings.append((compute.micro_batch_tokens, compute.activation_checkpointing))
    assert attempted_settings == [(100, None), (50, None), (50, True)]  # the longest sequence has 60 tokens


def test_backoff_doubles_resets_after_new_checkpoint_and_gives_up(policy):
    error = WorkersLostError("rank 1 died")
    assert [policy.handle_error(error) for _ in range(3)] == [0, 1, 3]
    policy.record_start(TrainingStarted(2, PLAN))
    assert sum(policy.handle_error(error) for _ in range(MAX_CONSECUTIVE_FAILURES)) == 247
    with pytest.raises(RunError, match=r"Gave up after 8 restarts.*rank 1 died"):
        policy.handle_error(error)


def test_rollback_and_fresh_start_persist_across_commands(policy, make_job):
    policy.handle_error(DivergenceError(5, "the loss was not finite at step 5"))
    policy.handle_error(PlateauError("the mean loss was 1"))
    job = make_job()
    next_job = RecoveryPolicy(job).build_next_job()
    assert next_job.schedule.learning_rate == pytest.approx(0.09 * job.schedule.learning_rate)
    assert next_job.seed == job.seed + 1


@pytest.mark.parametrize(
    ("root_cause", "consequence"),
    [
        (make_cuda_error("out of memory"), WorkersLostError("rank 0 died")),
        (make_cuda_error("unspecified launch failure"), WorkersLostError("rank 0 died")),
        (WorkersLostError("rank 1 died"), RuntimeError("an unrecognized message")),
        (ZeroDivisionError(), RuntimeError("Connection closed by peer")),
    ],
)
def test_root_cause_takes_precedence_over_its_consequences(root_cause, consequence):
    assert find_root_cause_rank({0: consequence, 1: root_cause, 2: consequence}) == 1


def test_error_description_is_bounded_and_has_type_and_rank():
    error = ValueError("word " * 1000)
    error.add_note("rank 3 on gpu-7")
    description = describe_error(error)
    assert description.startswith("ValueError: word") and description.endswith("(rank 3 on gpu-7)")
    assert len(description) < MAX_SUMMARY_CHARACTERS + 40
