import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from stillroom.common.storage import StoragePath
from stillroom.pretrain.corpus.shuffle import HashShuffle, split_bucket_ranges

SCHEMA = pa.schema({"key": pa.uint64(), "text": pa.large_string()})
row = st.fixed_dictionaries({"key": st.integers(0, 2**64 - 1), "text": st.text(max_size=5)})


@given(st.lists(st.lists(row, max_size=20), max_size=4), st.integers(1, 7))
def test_readers_partition_rows_by_key_range(tmp_path_factory, files, reader_count):
    shuffle = HashShuffle(StoragePath.parse(tmp_path_factory.mktemp("shuffle")), SCHEMA)
    names = [str(index) for index in range(len(files))]
    for name, rows in zip(names, files, strict=True):
        shuffle.write_rows(name, pa.Table.from_pylist(rows, SCHEMA))
    parts = [shuffle.read_buckets(names, buckets).to_pylist() for buckets in split_bucket_ranges(reader_count)]
    read_rows = [row for part in parts for row in sorted((row["key"], row["text"]) for row in part)]
    assert read_rows == sorted((row["key"], row["text"]) for rows in files for row in rows)
