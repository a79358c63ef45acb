import argparse
import inspect
import json
import tempfile
from pathlib import Path

import pytest

from stillroom.models.source import ModelSource
from stillroom.pretrain.tokenization.build import build_tokenizer
from stillroom.pretrain.tokenization.settings import VocabularySettings


@pytest.fixture(scope="session")
def documents():
    """Real prose and code, and some words that no pretrained tokenizer knows."""
    paragraphs = (inspect.getsource(argparse) + inspect.getsource(json)).split("\n\n")
    tickets = [f"Open Zorblaxium and restart the quuxifier {index}, then mail [EMAIL]." for index in range(60)]
    return paragraphs + tickets


@pytest.fixture(scope="session")
def build(tmp_path_factory, documents):
    root = tmp_path_factory.mktemp("tokenizers")

    def build_directory(base=None, architecture="bert", texts=documents, **settings):
        directory = Path(tempfile.mkdtemp(dir=root))
        statistics = build_tokenizer(
            directory,
            base=ModelSource.from_name(str(base)) if base else None,
            architecture=architecture,
            settings=VocabularySettings(**settings) if settings else None,
            placeholders=["[EMAIL]", "[IP]"],
            texts=lambda: iter([texts[:100], texts[100:]]),
            max_length=128,
        )
        return directory, statistics

    return build_directory
