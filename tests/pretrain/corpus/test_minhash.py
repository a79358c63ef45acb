import random

import pyarrow as pa

from stillroom.pretrain.corpus.minhash import compute_keys_and_bands, find_near_duplicates


def generate_words(rng, count):
    return [f"w{rng.randrange(10**6)}" for _ in range(count)]


def compute_jaccard(first, second):
    first_shingles, second_shingles = (
        {tuple(text[index : index + 5]) for index in range(len(text) - 4)} for text in (first, second)
    )
    return len(first_shingles & second_shingles) / len(first_shingles | second_shingles)


def find_duplicate_keys(texts):
    return set(find_near_duplicates(compute_keys_and_bands(texts, 0)[1])["key"].to_pylist())


def measure_detection_rate(shared_word_count, unique_word_count):
    rng = random.Random(shared_word_count)
    prefixes = [generate_words(rng, shared_word_count) for _ in range(300)]
    pairs = [[prefix + generate_words(rng, unique_word_count) for _ in range(2)] for prefix in prefixes]
    return compute_jaccard(*pairs[0]), len(
        find_duplicate_keys([" ".join(text) for pair in pairs for text in pair])
    ) / len(pairs)


def test_detection_rate_follows_jaccard_similarity():
    similarity, detection_rate = measure_detection_rate(184, 10)
    assert similarity == 0.9
    assert detection_rate >= 0.98
    similarity, detection_rate = measure_detection_rate(124, 40)
    assert similarity == 0.6
    assert detection_rate <= 0.01


def test_shared_template_is_not_a_duplicate():
    rng = random.Random(0)
    template = generate_words(rng, 70)
    assert not find_duplicate_keys([" ".join(template + generate_words(rng, 30)) for _ in range(2000)])


def test_large_cluster_keeps_few_texts_and_at_least_one():
    rng = random.Random(0)
    template = generate_words(rng, 200)
    assert 495 <= len(find_duplicate_keys([" ".join(template + generate_words(rng, 1)) for _ in range(500)])) < 500


def test_short_text_key_ignores_only_case_whitespace_and_final_punctuation():
    prefix = "How do I reset the password of my account on the"
    keys, bands = compute_keys_and_bands([f"{prefix} iPad?", f" {prefix.upper()}\n ipad", f"{prefix} iPod?"], 0)
    assert keys[0] == keys[1] != keys[2]
    assert not len(bands)


def test_unspaced_text_is_compared_by_character():
    rng = random.Random(0)
    text, other = ("".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(300)) for _ in range(2))
    assert len(find_duplicate_keys([text, text[:150] + "好" + text[151:], other])) == 1


def test_earlier_source_wins_and_duplicates_never_displace_each_other():
    text = " ".join(generate_words(random.Random(0), 200))
    pair = [f"{text} a", f"{text} b"]
    for first, second in (pair, pair[::-1]):
        (_, early), (keys, late) = compute_keys_and_bands([first], 0), compute_keys_and_bands([second], 1)
        assert find_near_duplicates(pa.concat_tables([late, early]))["key"].to_pylist() == keys.tolist()
    assert (
        len(
            find_near_duplicates(
                pa.concat_tables([compute_keys_and_bands(pair, 0)[1], compute_keys_and_bands(pair, 1)[1]])
            )
        )
        == 1
    )
