import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from stillroom.models.source import ModelSource
from tests.pretrain.corpus.corpus_helpers import WORDS


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A WordPiece tokenizer with one token for each of `WORDS`."""
    from transformers import PreTrainedTokenizerFast

    special_tokens = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    vocabulary = {token: index for index, token in enumerate([*special_tokens.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    directory = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    return ModelSource.from_name(str(directory))
