"""Nodes that die, drain and join, on a multi-node Ray cluster."""

import time

import pytest
import ray
from ray.cluster_utils import Cluster

from stillroom.common.ray_internals import disable_usage_reporter
from stillroom.training.job import TrainingStarted
from testing.launcher import read_metric_curve, train_job
from tests.faults import delay_step, inject_fault
from tests.training.supervised import assert_same_losses, run_supervised

pytestmark = pytest.mark.slow
NODE_OPTIONS = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture
def cluster():
    head_options = NODE_OPTIONS | {"num_cpus": 0, "include_dashboard": False}
    with disable_usage_reporter():
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
    ray.init(cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


class AttemptObserver:
    """An event handler that calls `actions[i]` once attempt `i` has trained for 12 steps."""

    def __init__(self, *actions):
        self.pending_actions = dict(enumerate(actions))
        self.start_events = []
        self.last_steps = []

    def __call__(self, event):
        if isinstance(event, TrainingStarted):
            self.start_events.append(event)
            self.last_steps.append(event.step)
            return
        self.last_steps[-1] = event["step"]
        attempt_index = len(self.start_events) - 1
        if event["step"] > self.start_events[-1].step + 12 and attempt_index in self.pending_actions:
            self.pending_actions.pop(attempt_index)()


def test_elastic_run_shrinks_when_node_dies_and_grows_when_node_joins(cluster, make_job):
    nodes = [cluster.add_node(**NODE_OPTIONS) for _ in range(2)]
    job, expected_job = (make_job(name, steps=300, checkpoint_every=5, learning_rate=1e-4) for name in ("a", "b"))
    observer = AttemptObserver(
        lambda: cluster.remove_node(nodes[0], allow_graceful=False), lambda: cluster.add_node(**NODE_OPTIONS)
    )
    log = run_supervised(inject_fault(job, delay_step, step=1, times=10**6), observer, workers=(1, 2), zero=3)
    assert [event.plan.world_size for event in observer.start_events] == [2, 1, 2]
    assert observer.start_events[1].step >= 10
    assert observer.start_events[2].step == observer.last_steps[1]
    assert "because more workers are available" in log
    train_job(expected_job)
    assert_same_losses(job, expected_job)


def test_run_saves_checkpoint_before_leaving_draining_node(cluster, make_job):
    nodes = [cluster.add_node(**NODE_OPTIONS) for _ in range(2)]

    def drain_node():
        deadline_ms = int(1000 * (time.time() + 300))
        client = ray._raylet.GcsClient(address=cluster.address)
        reason = ray.core.generated.autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
        is_accepted, _ = client.drain_node(nodes[1].node_id, reason, "spot", deadline_ms)
        assert is_accepted

    job, expected_job = (make_job(name, steps=120, learning_rate=1e-4) for name in ("a", "b"))
    observer = AttemptObserver(drain_node)
    log = run_supervised(inject_fault(job, delay_step, step=1, times=10**6), observer, workers=(1, 2))
    assert [event.plan.world_size for event in observer.start_events] == [2, 1]
    assert observer.start_events[1].step == observer.last_steps[0], "no step may be lost"
    assert read_metric_curve(job, "compute/workers")[-1] == 1
    assert "because a node is being drained" in log
    train_job(expected_job)
    assert_same_losses(job, expected_job)
