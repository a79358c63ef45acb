"""Reads a model's tokenizer, and writes one that unmodified transformers loads exactly as it was written."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from stillroom.common.errors import UserError

_DEFAULT_SPECIAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "bos_token": ("<s>",),
    "eos_token": ("</s>",),
}
_REQUIRED_SPECIAL_TOKENS = ("pad_token", "cls_token", "sep_token", "mask_token")
_SUBSTITUTE_SPECIAL_TOKENS = {"cls_token": "bos_token", "sep_token": "eos_token", "pad_token": "eos_token"}
"""Encoders such as EuroBERT and ESM frame a text with the tokens that a decoder would use."""
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


@dataclass
class TokenizerFiles:
    """A tokenizer, and the settings that transformers stores beside it."""

    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    """The special tokens, under the names that transformers gives them."""
    max_length: int | None = None

    @classmethod
    def from_directory(cls, path: Path, name: str, causal: bool = False) -> "TokenizerFiles":
        """Load the tokenizer in `path` for a `causal` or masked model. Error messages refer to it as `name`."""
        if not any(any(path.glob(pattern)) for pattern in _VOCABULARY_FILES):
            raise UserError(f"{name} holds no tokenizer: it has none of {', '.join(_VOCABULARY_FILES)}")
        try:
            config = _read_json(path / "special_tokens_map.json") | _read_json(path / "tokenizer_config.json")
            tokenizer = _load_tokenizer_file(path, config, causal)
            if tokenizer is None:
                from transformers import AutoTokenizer  # takes seconds

                converted = AutoTokenizer.from_pretrained(path)
                tokenizer, config = _get_backend_tokenizer(converted), config | converted.special_tokens_map
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"Cannot read the tokenizer of {name}: {str(error).strip().splitlines()[0]}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        special_tokens = _resolve_special_tokens(
            tokenizer, {"eos_token": "<|endoftext|>"} | config if causal else config
        )  # GPT-2 names none
        if causal and not special_tokens.keys() & {"eos_token", "sep_token"}:
            raise UserError(f"The tokenizer of {name} has no token that ends a text, which a decoder needs")
        for role, substitute in _SUBSTITUTE_SPECIAL_TOKENS.items():
            if not causal and substitute in special_tokens:
                special_tokens.setdefault(role, special_tokens[substitute])
        if not causal and (missing := [role for role in _REQUIRED_SPECIAL_TOKENS if role not in special_tokens]):
            raise UserError(f"The tokenizer of {name} has no {missing[0]}, which a masked language model needs")
        if not (causal or tokenizer.encode("").ids):
            raise UserError(f"The tokenizer of {name} puts no special tokens around a text, as an encoder's does")
        special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
        tokenizer.add_special_tokens(sorted(set(special_tokens.values()) - special))
        limit = config.get("model_max_length")
        return cls(tokenizer, special_tokens, int(limit) if limit and limit < 1e9 else None)

    def make_causal(self) -> None:
        """Stop appending special tokens to a prompt. The corpus appends the end token to each document."""
        if self.tokenizer.num_special_tokens_to_add(False):
            self.tokenizer.post_processor = processors.Sequence([])
        self.special_tokens.setdefault("eos_token", self.special_tokens.get("sep_token", ""))

    def write_directory(self, path: Path, *, has_token_types: bool, max_length: int) -> None:
        """Write it to `path`, for a model that reads `max_length` tokens, and token types if `has_token_types`."""
        path.mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(str(path / "tokenizer.json"), pretty=False)
        input_names = ["input_ids", "token_type_ids", "attention_mask"]
        if not has_token_types:
            input_names.remove("token_type_ids")
        config = {
            # Architecture-specific classes rebuild the tokenizer from its vocabulary. This one reads the file.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": input_names,
            "model_max_length": max(self.max_length or 0, max_length),
            "clean_up_tokenization_spaces": False,
            **self.special_tokens,
        }
        (path / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _get_backend_tokenizer(hf_tokenizer: Any) -> Tokenizer:
    """Return the `tokenizers` form of `hf_tokenizer`. transformers implements ESM's in Python only."""
    if hf_tokenizer.is_fast:
        return cast(Tokenizer, hf_tokenizer.backend_tokenizer)
    if type(hf_tokenizer).__name__ != "EsmTokenizer":
        raise ValueError(f"{type(hf_tokenizer).__name__} cannot be converted to a tokenizer.json")
    vocabulary = hf_tokenizer.get_vocab()
    tokenizer = Tokenizer(models.WordLevel(vocabulary, hf_tokenizer.unk_token))
    longest_token = Regex("|".join(map(re.escape, sorted(vocabulary, key=len, reverse=True))))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(longest_token, "isolated")]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.Fuse()
    start, end = hf_tokenizer.cls_token, hf_tokenizer.eos_token
    framing = [token for token in (start, "$A", end) if token]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=framing,
        pair=[*framing, "$B", *framing[2:]],
        special_tokens=[(token, vocabulary[token]) for token in (start, end) if token],
    )
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _load_tokenizer_file(path: Path, config: dict[str, Any], causal: bool) -> Tokenizer | None:
    """Return None unless tokenizer.json is complete and consistent with the overrides in `config`."""
    if not (path / "tokenizer.json").exists():
        return None
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    overrides = [
        (tokenizer.normalizer, "lowercase", "do_lower_case"),
        (tokenizer.normalizer, "strip_accents", "strip_accents"),
        (tokenizer.normalizer, "handle_chinese_chars", "tokenize_chinese_chars"),
        (tokenizer.pre_tokenizer, "add_prefix_space", "add_prefix_space"),
    ]
    is_consistent = all(
        getattr(part, name, config[key]) == config[key] for part, name, key in overrides if key in config
    )
    return tokenizer if is_consistent and (causal or tokenizer.num_special_tokens_to_add(False)) else None


def _resolve_special_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    special_tokens = {}
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for role, default_tokens in _DEFAULT_SPECIAL_TOKENS.items():
        configured_token = config[role]["content"] if isinstance(config.get(role), dict) else config.get(role)
        if configured_token and tokenizer.token_to_id(configured_token) is not None:
            special_tokens[role] = configured_token
        elif found := [token for token in default_tokens if token in added]:
            special_tokens[role] = found[0]
    return special_tokens
