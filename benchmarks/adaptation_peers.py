"""The peers of a fine-tuned sentence encoder: SetFit's method, and direct fine-tuning in a plain loop.

Both follow their libraries' documented settings, and run on a GPU if there is one.
"""

from collections import defaultdict
from itertools import batched
from random import Random

import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE, MAX_LENGTH = 16, 256
SETFIT_ITERATIONS, SETFIT_MAX_STEPS, SETFIT_LEARNING_RATE = 20, 2000, 2e-5
DIRECT_EPOCHS, DIRECT_MIN_STEPS, DIRECT_LEARNING_RATE = 5, 500, 1e-4


def _train_model(model, batches, compute_loss, learning_rate):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    model.train()
    for batch in batches:
        compute_loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


def _load_tokenizer(model_name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    options = {"padding": True, "truncation": True, "max_length": MAX_LENGTH, "return_tensors": "pt"}
    return lambda examples: tokenizer([example.text for example in examples], **options).to(DEVICE)


def train_setfit(model_name, train, seed):
    """Train `model_name` on the `train` examples as SetFit does, with `seed`. Return a function that predicts labels.

    The encoder learns a cosine of 1 or 0 for pairs with equal or different labels, and feeds a logistic regression.
    """
    rng, tokenize = Random(seed), _load_tokenizer(model_name)
    model = transformers.AutoModel.from_pretrained(model_name).to(DEVICE)
    examples_by_label = defaultdict(list)
    for example in train:
        examples_by_label[example.label].append(example)
    pairs = []
    for example in train * SETFIT_ITERATIONS:
        while (negative := rng.choice(train)).label == example.label:
            pass
        pairs += [(example, rng.choice(examples_by_label[example.label]), 1.0), (example, negative, 0.0)]
    rng.shuffle(pairs)

    def embed_examples(examples):
        inputs = tokenize(examples)
        return F.normalize((model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1))

    def compute_loss(batch):
        firsts, seconds, targets = zip(*batch, strict=True)
        first_vectors, second_vectors = embed_examples(firsts + seconds).chunk(2)
        return F.mse_loss((first_vectors * second_vectors).sum(1), torch.tensor(targets, device=DEVICE))

    @torch.no_grad()
    def compute_features(examples):
        return torch.cat([embed_examples(batch) for batch in batched(examples, 64)]).cpu().numpy()

    _train_model(model, list(batched(pairs, BATCH_SIZE))[:SETFIT_MAX_STEPS], compute_loss, SETFIT_LEARNING_RATE)
    head = LogisticRegression(max_iter=1000).fit(compute_features(train), [example.label for example in train])
    return lambda examples: head.predict(compute_features(examples)).tolist()


def train_directly(model_name, train, seed):
    """Fine-tune `model_name` as a classifier of the `train` examples with `seed`. Return a function as above."""
    rng, tokenize, labels = Random(seed), _load_tokenizer(model_name), sorted({example.label for example in train})
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=len(labels))
    model.to(DEVICE)
    batches = []
    while len(batches) < max(DIRECT_EPOCHS * len(train) / BATCH_SIZE, DIRECT_MIN_STEPS):
        batches += batched(rng.sample(train, len(train)), BATCH_SIZE)

    def compute_loss(batch):
        targets = torch.tensor([labels.index(example.label) for example in batch], device=DEVICE)
        return model(**tokenize(batch), labels=targets).loss

    @torch.no_grad()
    def predict_labels(examples):
        logits = torch.cat([model(**tokenize(batch)).logits for batch in batched(examples, 64)])
        return [labels[index] for index in logits.argmax(1).tolist()]

    _train_model(model, batches, compute_loss, DIRECT_LEARNING_RATE)
    return predict_labels


PEERS = {"setfit": train_setfit, "direct": train_directly}
