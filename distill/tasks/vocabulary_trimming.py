"""Remove unused tokens from a student's tokenizer and embedding matrix, which accounts for most of its size.

The training texts keep their tokenization. Other text is split into shorter tokens, down to single characters.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

type JsonObject = dict[str, Any]


def trim_vocabulary(
    model: PreTrainedModel,
    tokenizer_directory: Path,
    used_ids: list[int],
    common_token_count: int,
    output_directory: Path,
) -> None:
    """Trim `model` in place, and write the trimmed tokenizer of `tokenizer_directory` to `output_directory`.

    The tokens in `used_ids` and the `common_token_count` most frequent tokens are retained.
    """
    tokenizer_json = json.loads((tokenizer_directory / "tokenizer.json").read_bytes())
    new_ids = trim_tokenizer_json(tokenizer_json, used_ids, common_token_count)
    for name in ("tokenizer_config.json", "cleaning.json"):
        shutil.copyfile(tokenizer_directory / name, output_directory / name)
    (output_directory / "tokenizer.json").write_text(json.dumps(tokenizer_json, ensure_ascii=False), encoding="utf-8")
    config = model.config
    special_ids = {key: new_ids.get(value) for key, value in config.to_dict().items() if key.endswith("_token_id")}
    config.update(special_ids | {"vocab_size": len(new_ids)})
    embeddings = model.get_input_embeddings().weight[list(new_ids)]  # type: ignore[index]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(embeddings, padding_idx=config.pad_token_id))


def trim_tokenizer_json(tokenizer_json: JsonObject, used_ids: list[int], common_token_count: int) -> dict[int, int]:
    """Trim `tokenizer_json` in place, and return the new id of each retained old id, in ascending order.

    Single characters, special tokens, `used_ids` and the `common_token_count` most frequent tokens are retained.
    """
    model, added_tokens = tokenizer_json["model"], tokenizer_json["added_tokens"]
    is_unigram = model["type"] == "Unigram"
    token_ids: dict[str, int]
    if is_unigram:
        token_ids = {token: token_id for token_id, (token, _) in enumerate(model["vocab"])}
        by_frequency = sorted(token_ids, key=lambda token: -model["vocab"][token_ids[token]][1])
    else:
        token_ids = model["vocab"]
        by_frequency = sorted(token_ids, key=token_ids.__getitem__)  # BPE and WordPiece assign ids by frequency.

    prefix = model.get("continuing_subword_prefix") or ""
    characters = {token for token in token_ids if len(token.removeprefix(prefix)) <= 1 or token.startswith("<0x")}
    subwords = [token for token in by_frequency if token not in characters and not token.startswith("[unused")]
    added_ids = {token["id"] for token in added_tokens}
    required_ids = {*used_ids, *added_ids, model.get("unk_id"), token_ids.get(model.get("unk_token"))}
    retained = characters | set(subwords[:common_token_count])
    retained |= {token for token, token_id in token_ids.items() if token_id in required_ids}
    if model["type"] == "BPE":
        retained = _add_merge_ancestors(retained, model["merges"], prefix)
        model["merges"] = [pair for pair in model["merges"] if pair[0] + pair[1].removeprefix(prefix) in retained]

    old_ids = sorted({token_ids[token] for token in retained} | added_ids)
    new_ids = {old_id: new_id for new_id, old_id in enumerate(old_ids)}
    if is_unigram:
        model["vocab"] = [entry for token_id, entry in enumerate(model["vocab"]) if token_id in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {token: new_ids[token_id] for token, token_id in token_ids.items() if token in retained}
    for token in added_tokens:
        token["id"] = new_ids[token["id"]]
    _remap_processor_ids(tokenizer_json["post_processor"], new_ids)
    return new_ids


def _add_merge_ancestors(tokens: set[str], merges: list[list[str]], prefix: str) -> set[str]:
    """Return `tokens` plus every intermediate token of any sequence of `merges` that produces one of them."""
    parents: dict[str, list[str]] = defaultdict(list)
    for left, right in merges:
        parents[left + right.removeprefix(prefix)] += [left, right]
    closure, pending = set(tokens), list(tokens)
    while pending:
        new_tokens = set(parents.get(pending.pop(), ())) - closure
        closure |= new_tokens
        pending += new_tokens
    return closure


def _remap_processor_ids(processor: JsonObject, new_ids: dict[int, int]) -> None:
    for child in processor.get("processors", ()):
        _remap_processor_ids(child, new_ids)
    for role in {"cls", "sep"} & processor.keys():
        processor[role][1] = new_ids[processor[role][1]]
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new_ids[token_id] for token_id in token["ids"]]
