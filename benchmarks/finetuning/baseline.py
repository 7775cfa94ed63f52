"""The standard recipe of each head in `transformers`, with dynamic padding."""

import math
import time

import numpy as np
import torch
import transformers
from cases import CASES, MODEL, SEQ_LEN, STRIDE, load_splits
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score
from torchmetrics.functional.text import squad

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def encode_texts(*texts, truncation=True, **options):
    return tokenizer(*texts, truncation=truncation, max_length=SEQ_LEN, padding=True, return_tensors="pt", **options)


def get_column(examples, name):
    return [example[name] for example in examples]


class SequenceTask:
    def __init__(self, head, training):
        self.head = head
        self.labels = [None]
        if head != "regression":
            self.labels = sorted(set(np.concatenate([np.atleast_1d(example["label"]) for example in training])))
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(self.labels))

    def build_inputs(self, examples):
        return encode_texts(*(get_column(examples, name) for name in ("text", "text_pair") if name in examples[0]))

    def build_targets(self, examples):
        labels = get_column(examples, "label")
        if self.head == "multilabel":
            return torch.tensor([[float(name in names) for name in self.labels] for names in labels])
        return torch.tensor(labels if self.head == "regression" else [self.labels.index(name) for name in labels])

    def compute_loss(self, examples):
        return self.model(**self.build_inputs(examples), labels=self.build_targets(examples)).loss

    def predict(self, examples):
        return self.model(**self.build_inputs(examples)).logits.numpy()

    def compute_metrics(self, examples, predictions):
        gold = self.build_targets(examples).numpy()
        logits = np.array(predictions)
        if self.head == "multilabel":
            return {f"{mean}_f1": f1_score(gold, logits > 0, average=mean) for mean in ("micro", "macro")}
        if self.head == "regression":
            return {"pearson": stats.pearsonr(gold, logits[:, 0])[0], "spearman": stats.spearmanr(gold, logits)[0]}
        return {"accuracy": (logits.argmax(1) == gold).mean()}


class NerTask:
    def __init__(self, head, training):
        self.labels = sorted({tag for example in training for tag in example["tags"]})
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=len(self.labels))

    def build_inputs(self, examples):
        """Return the inputs, and the row, position and word index of each word's first token."""
        inputs = encode_texts(get_column(examples, "tokens"), is_split_into_words=True)
        words = [inputs.word_ids(row) for row in range(len(examples))]
        return inputs, [(row, ids.index(word), word) for row, ids in enumerate(words) for word in set(ids) - {None}]

    def compute_loss(self, examples):
        inputs, first_tokens = self.build_inputs(examples)
        labels = torch.full_like(inputs.input_ids, -100)
        for row, position, word in first_tokens:
            labels[row, position] = self.labels.index(examples[row]["tags"][word])
        return self.model(**inputs, labels=labels).loss

    def predict(self, examples):
        inputs, first_tokens = self.build_inputs(examples)
        tag_ids = self.model(**inputs).logits.argmax(-1)
        tags = [["O"] * len(example["tokens"]) for example in examples]
        for row, position, word in first_tokens:
            tags[row][word] = self.labels[tag_ids[row, position]]
        return tags

    def compute_metrics(self, examples, predictions):
        return {"f1": entity_f1(get_column(examples, "tags"), predictions)}


class QaTask:
    def __init__(self, head, training):
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(MODEL)

    def build_inputs(self, examples):
        """Return the inputs, and each window's example index, token offsets and context mask."""
        texts = get_column(examples, "question"), get_column(examples, "context")
        options = {"stride": STRIDE, "return_overflowing_tokens": True, "return_offsets_mapping": True}
        inputs = encode_texts(*texts, truncation="only_second", **options)
        example_indices = inputs.pop("overflow_to_sample_mapping").tolist()
        offsets = inputs.pop("offset_mapping").numpy()
        return (
            inputs,
            example_indices,
            offsets,
            np.array([inputs.sequence_ids(row) for row in range(len(example_indices))]) == 1,
        )

    def compute_loss(self, examples):
        inputs, *windows = self.build_inputs(examples)
        spans = []
        for example_index, offsets, is_context in zip(*windows, strict=True):
            answer = examples[example_index]["answers"][0]
            context = np.flatnonzero(is_context)
            start = answer["answer_start"]
            end = start + len(answer["text"])
            before = context[offsets[context, 0] <= start]
            after = context[offsets[context, 1] >= end]
            spans.append((before[-1], after[0]) if len(before) and len(after) else (0, 0))
        starts, ends = torch.tensor(spans).T
        return self.model(**inputs, start_positions=starts, end_positions=ends).loss

    def predict(self, examples):
        inputs, *windows = self.build_inputs(examples)
        output = self.model(**inputs)
        best = [(-np.inf, "")] * len(examples)
        for starts, ends, example_index, offsets, is_context in zip(*output.to_tuple(), *windows, strict=True):
            allowed = np.triu(np.tril(np.outer(is_context, is_context), 29))
            scores = np.where(allowed, (starts[:, None] + ends).numpy(), -np.inf)
            start, end = np.unravel_index(scores.argmax(), scores.shape)
            text = examples[example_index]["context"][offsets[start, 0] : offsets[end, 1]]
            best[example_index] = max(best[example_index], (scores.max(), text))
        return [text for _, text in best]

    def compute_metrics(self, examples, predictions):
        answers = [{"id": index, "prediction_text": text} for index, text in enumerate(predictions)]
        gold = [
            {"id": index, "answers": {"text": get_column(example["answers"], "text")}}
            for index, example in enumerate(examples)
        ]
        return {name: score / 100 for name, score in squad(answers, gold).items()}


class SimilarityTask:
    """Mean pooling with the CoSENT loss, as sentence-transformers recommends."""

    def __init__(self, head, training):
        self.model = transformers.AutoModel.from_pretrained(MODEL)

    def predict(self, examples):
        inputs = [encode_texts(get_column(examples, name)) for name in ("text", "text_pair")]
        sums = [(self.model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1) for batch in inputs]
        return torch.cosine_similarity(*sums)

    def compute_loss(self, examples):
        scores = 20 * self.predict(examples)
        labels = torch.tensor(get_column(examples, "label"))
        misordered = (scores[:, None] - scores)[labels[:, None] < labels]
        return torch.logsumexp(torch.cat([torch.zeros(1), misordered]), 0)

    def compute_metrics(self, examples, predictions):
        return {"spearman": stats.spearmanr(get_column(examples, "label"), predictions)[0]}


def run_case(name, data, seed, steps=None):
    """Return the scores on each test set, and examples per second in training and prediction."""
    case = CASES[name]
    training, tests = load_splits(name, data)
    torch.manual_seed(seed)
    task = {"ner": NerTask, "qa": QaTask, "embedding": SimilarityTask}.get(case.head, SequenceTask)(case.head, training)
    params = list(task.model.parameters())
    steps = steps or math.ceil(case.epochs * len(training) / case.batch_size)
    groups = [[param for param in params if (param.ndim > 1) == decays] for decays in (True, False)]
    groups = [{"params": groups[0], "weight_decay": 0.01}, {"params": groups[1], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, case.learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(0.1 * steps), steps)
    loader = torch.utils.data.DataLoader(training, case.batch_size, shuffle=True, collate_fn=list)
    batches = [batch for _ in range(case.epochs) for batch in loader][:steps]

    task.model.train()
    start_time = time.perf_counter()
    for batch in batches:
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = task.compute_loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    result = {"training": sum(map(len, batches)) / (time.perf_counter() - start_time), "scores": {}}

    task.model.eval()
    start_time = time.perf_counter()
    for test, examples in tests.items():
        examples = sorted(examples, key=lambda example: len(str(example)))  # minimizes padding
        with torch.inference_mode():
            test_batches = (examples[start : start + 32] for start in range(0, len(examples), 32))
            predictions = [prediction for batch in test_batches for prediction in task.predict(batch)]
        result["scores"][test] = {
            key: float(value) for key, value in task.compute_metrics(examples, predictions).items()
        }
    return result | {"prediction": sum(map(len, tests.values())) / (time.perf_counter() - start_time)}
