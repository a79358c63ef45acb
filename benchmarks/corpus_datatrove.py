"""The peer in corpus.py: datatrove reads, deduplicates with MinHash, redacts and tokenizes, with its defaults.

It needs a separate environment: pip install 'datatrove[processing]' 'tokenizers<1' orjson spacy
Arguments: INPUT_DIRECTORY OUTPUT_DIRECTORY TOKENIZER_JSON WORKERS
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main(input_directory: str, output_directory: str, tokenizer: str, worker_count: int) -> None:
    """Process `input_directory` into `output_directory` with the `tokenizer` file and `worker_count` processes."""
    final_step = [
        JsonlReader(input_directory),
        minhash.MinhashDedupFilter(f"{output_directory}/remove"),
        PIIFormatter(),
        DocumentTokenizer(f"{output_directory}/tokens", tokenizer),
    ]
    steps = [
        ([JsonlReader(input_directory), minhash.MinhashDedupSignature(f"{output_directory}/signatures")], worker_count),
        (
            [minhash.MinhashDedupBuckets(f"{output_directory}/signatures", f"{output_directory}/buckets")],
            minhash.MinhashConfig().num_buckets,
        ),
        ([minhash.MinhashDedupCluster(f"{output_directory}/buckets", f"{output_directory}/remove")], 1),
        (final_step, worker_count),
    ]
    for index, (pipeline, task_count) in enumerate(steps):
        LocalPipelineExecutor(
            pipeline, task_count, min(worker_count, task_count), logging_dir=f"{output_directory}/logs/{index}"
        ).run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
