"""Gives Parquet parts one schema, and concatenates parts into one file."""

from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from stillroom.common.storage import StoragePath
from stillroom.inference.bulk.part_directory import STORAGE_THREAD_COUNT
from stillroom.inference.prediction_writers import PredictionWriter


def unify_parquet_parts(paths: list[StoragePath]) -> None:
    """Rewrite those of `paths` whose column types differ from the others', as after a part with only errors."""
    with ThreadPoolExecutor(STORAGE_THREAD_COUNT) as pool:
        schemas = list(pool.map(lambda path: pq.read_schema(path.path, filesystem=path.filesystem), paths))
    if all(schema == schemas[0] for schema in schemas):
        return
    # The writer stores a column without any value as strings.
    typed_names = {field.name for schema in schemas for field in schema if field.type != pa.string()}
    unified = pa.unify_schemas(
        [
            pa.schema(
                field.with_type(pa.null()) if field.name in typed_names and field.type == pa.string() else field
                for field in schema
            )
            for schema in schemas
        ],
        promote_options="permissive",
    )
    for path, schema in zip(paths, schemas, strict=True):
        if schema != unified:
            table = _read_table(path)
            columns = [
                table[field.name].cast(field.type)
                if field.name in table.column_names and table[field.name].null_count < len(table)
                else pa.nulls(len(table), field.type)
                for field in unified
            ]
            with path.stage_for_write() as draft:
                pq.write_table(pa.table(columns, schema=unified), draft)


def concatenate_parts(
    paths: list[StoragePath], writer: PredictionWriter, stream: BinaryIO, prediction_keys: list[str]
) -> None:
    """Write the rows of `paths`, with `prediction_keys`, to `stream`. Unless `writer` is for Parquet, they are JSON."""
    if writer.output_format == "parquet" and paths:
        with pq.ParquetWriter(stream, _read_table(paths[0]).schema) as parquet_writer:
            for path in paths:
                parquet_writer.write_table(_read_table(path))
    else:
        rows = (orjson.loads(line) for path in paths for line in path.read_bytes().splitlines())
        writer(rows, stream, prediction_keys)


def _read_table(path: StoragePath) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(path.read_bytes())).read()
