import pytest

from testing.launcher import train_job
from testing.synthetic import make_hf_model, make_pretrain_job, write_corpus, write_model

DEFAULT_SETTINGS = {"steps": 8, "batch_tokens": 160, "learning_rate": 3e-3, "mask_rate": 0.3}  # an epoch is < 4 steps


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), make_hf_model("bert"))


@pytest.fixture
def make_job(tmp_path, corpus, model):
    """A factory for pretraining jobs. `directory` is a name within `tmp_path`, or a `StoragePath`."""

    def make_job(directory="run", model=model, **settings):
        stage_directory = tmp_path / directory if isinstance(directory, str) else directory
        return make_pretrain_job(stage_directory, corpus, model, **DEFAULT_SETTINGS | settings)

    return make_job


@pytest.fixture(scope="session")
def uninterrupted_job(tmp_path_factory, corpus, model):
    """The default job, finished on one rank without a fault."""
    job = make_pretrain_job(tmp_path_factory.mktemp("uninterrupted"), corpus, model, **DEFAULT_SETTINGS)
    train_job(job)
    return job
