"""The processes that `benchmarks.gpu` times. Each takes a `wait_at_barrier` function and returns tokens per second."""

import multiprocessing
import tempfile
import time
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, Trainer

from benchmarks import trainer_peer
from stillroom.training.job import TrainingStarted
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel, read_metric_curve

TEMPERATURE = 2


def read_clock():
    """Return the time once the GPU has finished all launched work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimingChannel(RecordingChannel):
    """Times the steps from `first_step` to `last_step`, and a teacher's pass if the stage has one."""

    def __init__(self, first_step, last_step, wait_at_barrier):
        super().__init__()
        self.timed_steps, self.wait_at_barrier = (first_step, last_step), wait_at_barrier
        self.times, self.teacher_start_time, self.teacher_seconds = [], None, 0.0

    def send_event(self, event):
        """Read the clock if `event` starts or ends a timed interval."""
        if isinstance(event, str) and "fast path" in event:
            raise RuntimeError(event)
        if isinstance(event, str) and event.startswith("the teacher labels"):
            self.wait_at_barrier()
            self.teacher_start_time = read_clock()
        elif isinstance(event, TrainingStarted) and self.teacher_start_time:
            self.teacher_seconds = read_clock() - self.teacher_start_time
        elif isinstance(event, dict) and event["step"] in self.timed_steps:
            self.wait_at_barrier()
            self.times.append(read_clock())


def measure_stillroom(job, warmup_steps, compute, wait_at_barrier):
    """Run the worker function on `job` with the `compute` settings. A teacher's pass is spread over all steps."""
    with tempfile.TemporaryDirectory() as store_directory:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{store_directory}/store", rank=0, world_size=1)
        channel = TimingChannel(warmup_steps, job.schedule.steps - 2, wait_at_barrier)
        run_worker(replace(job, compute=compute), channel)
        dist.destroy_process_group()
    # A step is reported after the next one has been launched, so the clock readings include that one.
    tokens = read_metric_curve(job, "train/tokens")
    timed_tokens = tokens[channel.timed_steps[1]] - tokens[channel.timed_steps[0]]
    return 1 / ((channel.times[1] - channel.times[0]) / timed_tokens + channel.teacher_seconds / tokens[-1])


def measure_trainer_pretraining(job, model_directory, mode, warmup_steps, wait_at_barrier):
    """Run the Trainer in `mode` on the corpus, batch size and masking rate of `job`."""
    multiprocessing.set_start_method("fork", force=True)  # for the data loader's workers
    data = job.workload.data
    arguments = (data.corpus.uri, model_directory, mode, job.schedule.steps, data.batch_tokens, data.config.mask_rate)
    return trainer_peer.run_measurement(*arguments, warmup_steps=warmup_steps, wait_at_barrier=wait_at_barrier)[0]


def measure_trainer_task(job, model_directory, teacher_directory, mode, steps, warmup_steps, wait_at_barrier):
    """Run the Trainer in `mode` for `steps` on the windows and batch size of `job`, with a live teacher if given."""
    multiprocessing.set_start_method("fork", force=True)
    windows = job.workload.data.windows
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(model_directory))
    rows = [
        {"input_ids": windows.ids[start:stop].tolist(), "labels": index % model.config.num_labels}
        for index, (start, stop) in enumerate(zip(windows.offsets[:-1], windows.offsets[1:], strict=True))
    ]
    # Few distinct lengths mean few graph captures.
    tokenizer = AutoTokenizer.from_pretrained(job.workload.data.tokenizer.uri)
    collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=32 if "compiled" in mode else 8)
    with tempfile.TemporaryDirectory() as output_directory:
        batch_size = job.schedule.batch_tokens / windows.training_lengths.mean()
        arguments = trainer_peer.build_training_arguments(
            output_directory, mode, batch_size, max_steps=steps, dataloader_drop_last=True
        )
        trainer = Trainer(model, arguments, collator, rows)
        if teacher_directory:
            trainer.compute_loss = build_distillation_loss(teacher_directory, arguments)
        return trainer_peer.measure_training_rate(
            trainer, trainer_peer.count_unpadded_tokens, warmup_steps, wait_at_barrier
        )


def build_distillation_loss(teacher_directory, arguments):
    """Return a `Trainer.compute_loss` with the bf16 teacher in `teacher_directory`, compiled as `arguments` say."""
    teacher = AutoModelForSequenceClassification.from_pretrained(teacher_directory, dtype=torch.bfloat16)
    teacher = teacher.to(arguments.device).eval()
    if arguments.torch_compile:
        teacher = torch.compile(teacher, mode=arguments.torch_compile_mode)

    def compute_loss(model, inputs, **_):
        labels = inputs.pop("labels")
        with torch.no_grad():
            targets = (teacher(**inputs).logits.float() / TEMPERATURE).softmax(1)
        logits = model(**inputs).logits
        return F.cross_entropy(logits / TEMPERATURE, targets) * TEMPERATURE**2 + F.cross_entropy(logits, labels)

    return compute_loss
