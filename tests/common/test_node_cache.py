import multiprocessing
from contextlib import ExitStack

import pytest

from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLROOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STILLROOM_CACHE_GB", "3e-6")  # three shards
    return tmp_path / "cache"


@pytest.fixture
def shards(bucket):
    shards = [bucket / f"shard-{index}" for index in range(5)]
    for index, shard in enumerate(shards):
        shard.write_bytes(bytes([index]) * 999)
    return shards


def read_through_cache(location):
    with open_local_copy(location) as path:
        return path.read_bytes()


def list_cached_files(cache_directory):
    return sorted(path.name for path in cache_directory.glob("*/*"))


def run_rank(model, barrier):
    barrier.wait(60)
    with open_local_copy(model) as path:
        barrier.wait(60)  # as ranks do when they load weights under ZeRO-3
        assert (path / "weights").read_bytes() == b"w" * 999


def test_concurrent_ranks_share_one_download(s3_server, bucket):
    (bucket / "model/weights").write_bytes(b"w" * 999)
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(3)
    processes = [spawn.Process(target=run_rank, args=(bucket / "model", barrier)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert s3_server.count_downloads(bucket / "model") == 1


def test_least_recently_used_entry_is_evicted_first(s3_server, shards, cache_directory):
    for index in [0, 1, 2, 0, 3, 0, 4]:
        assert read_through_cache(shards[index]) == bytes([index]) * 999
        assert len(list_cached_files(cache_directory)) <= 3
    assert list_cached_files(cache_directory) == ["shard-0", "shard-3", "shard-4"]
    assert s3_server.count_downloads(shards[0]) == 1


def test_entries_in_use_are_not_evicted(shards, cache_directory):
    with ExitStack() as stack:
        paths = [stack.enter_context(open_local_copy(shard)) for shard in shards[:4]]
        assert all(path.exists() for path in paths)
    read_through_cache(shards[4])
    assert len(list_cached_files(cache_directory)) == 3


def test_changed_file_is_downloaded_again(shards):
    read_through_cache(shards[0])
    shards[0].write_bytes(b"new")
    assert read_through_cache(shards[0]) == b"new"


def test_partial_downloads_are_evicted_and_never_returned(shards, cache_directory, monkeypatch):
    def copy_partially(self, target):
        target.write_bytes(b"?" * 900)
        raise OSError("connection lost")

    with monkeypatch.context() as patch:
        patch.setattr(StoragePath, "copy_to", copy_partially)
        for shard in shards:
            with pytest.raises(OSError, match="connection lost"):
                read_through_cache(shard)
    assert len(list_cached_files(cache_directory)) <= 3
    assert read_through_cache(shards[4]) == bytes([4]) * 999


def test_local_files_are_not_copied(tmp_path, cache_directory):
    with open_local_copy(StoragePath.parse(tmp_path)) as path:
        assert path == tmp_path and not cache_directory.exists()


def test_missing_file_raises_file_not_found(bucket):
    with pytest.raises(FileNotFoundError, match="missing"):
        read_through_cache(bucket / "missing")
