"""The `transformers` baseline on PyTorch, tuned for speed: SDPA, fused AdamW, and bf16 where the hardware has it."""

import json
import statistics

import numpy as np
import torch
import transformers
from bench import measure_seconds
from inference import BATCH_SIZE, NEW_TOKEN_COUNT
from pretraining import WARM_UP_STEPS

from pretrain.config.run import load_config
from pretrain.conversion.huggingface.config import build_hf_config
from pretrain.data.token_store.store import TRAIN_SPLIT, TokenStore
from pretrain.tasks.objectives.registry import create_objective

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
transformers.logging.set_verbosity_error()


def measure_like_run(run_directory, store_path, micro_batch_size, mode):
    """Return tokens per second on the model and the rows of a pretrain run."""
    return measure_pretraining(load_config(run_directory / "config.yaml")[0], store_path, micro_batch_size, mode)


def measure_pretraining(config, store_path, micro_batch_size, mode, after_warm_up=lambda: None):
    """Return the median tokens per second of `config.steps` steps, without the warm-up steps."""
    store = TokenStore(store_path)
    objective = create_objective(config.objective, store.tokenizer, config.seq_len)
    dataset = objective.create_dataset(store.get_shards(TRAIN_SPLIT), config.seed)
    hf_config = build_hf_config(config.model, config.objective.next_sentence, store.tokenizer.special_ids.pad)
    hf_config |= {"activation_function": "gelu_pytorch_tanh", "use_cache": False}  # GPT-2's faster implementation
    if DEVICE == "cuda":  # an aligned vocabulary is much faster there
        hf_config["vocab_size"] += -hf_config["vocab_size"] % 128
    model = getattr(transformers, hf_config["architectures"][0])(transformers.AutoConfig.for_model(**hf_config))
    run_step = _build_train_step(model, mode)
    throughputs = []
    for step in range(config.steps):
        if step == WARM_UP_STEPS:
            after_warm_up()
        batch = dataset.build_rows(step * config.batch_size + np.arange(config.batch_size))
        tensors = {
            name: torch.tensor(array, dtype=torch.long).split(micro_batch_size)
            for name, array in _convert_batch(batch).items()
        }
        micro_batches = [dict(zip(tensors, values, strict=True)) for values in zip(*tensors.values(), strict=True)]
        throughputs.append((batch["segments"] > 0).sum() / measure_seconds(run_step, micro_batches))
    return statistics.median(throughputs[WARM_UP_STEPS:])


def _convert_batch(batch):
    """Treat each full row as one document: no padding and no attention mask, which is the baseline's fastest case."""
    if "target_positions" not in batch:
        return {"input_ids": batch["tokens"], "labels": batch["tokens"]}
    labels = np.full_like(batch["tokens"], -100)
    np.put_along_axis(labels, batch["target_positions"], np.where(batch["targets"] < 0, -100, batch["targets"]), 1)
    inputs = {"input_ids": batch["tokens"], "labels": labels}
    if "pair_labels" in batch:
        inputs |= {"token_type_ids": batch["types"], "next_sentence_label": batch["pair_labels"][:, 0].clip(0)}
    return inputs


def _build_train_step(model, mode):
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if mode == "compiled" else model

    def run_step(micro_batches):
        for inputs in micro_batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16):
                loss = forward(**{name: tensor.to(DEVICE) for name, tensor in inputs.items()}).loss / len(micro_batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # waits for the device

    return run_step


def measure_finetuning(model_directory, data_file, mode):
    """Return examples per second, with each batch padded to its longest example."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    examples = _read_jsonl(data_file)
    run_step = _build_train_step(transformers.AutoModelForSequenceClassification.from_pretrained(model_directory), mode)
    step_seconds = []
    for start in range(0, len(examples), BATCH_SIZE):
        batch = examples[start : start + BATCH_SIZE]
        inputs = tokenizer([example["text"] for example in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([example["label"] for example in batch])
        step_seconds.append(measure_seconds(run_step, [{**inputs, "labels": labels}]))
    return BATCH_SIZE / statistics.mean(sorted(step_seconds)[:-WARM_UP_STEPS])  # the slowest steps compile


def measure_prediction(model_directory, data_file, dtype):
    """Return examples per second from a file to labels, with the examples sorted by length to minimize padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory, dtype=dtype)
    model.to(DEVICE).eval()

    @torch.inference_mode()
    def predict_file():
        rows = sorted(tokenizer([example["text"] for example in _read_jsonl(data_file)])["input_ids"], key=len)
        for start in range(0, len(rows), BATCH_SIZE):
            inputs = tokenizer.pad({"input_ids": rows[start : start + BATCH_SIZE]}, return_tensors="pt")
            model(**inputs.to(DEVICE)).logits.softmax(-1).tolist()

    predict_file()
    return len(_read_jsonl(data_file)) / measure_seconds(predict_file)


def measure_generation(model_directory, prompts, dtype):
    """Return generated tokens per second, including tokenization and detokenization."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype).to(DEVICE).eval()

    def generate_texts():
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
        token_ids = model.generate(**inputs, max_new_tokens=NEW_TOKEN_COUNT, do_sample=False, eos_token_id=None)
        tokenizer.batch_decode(token_ids)

    generate_texts()
    return len(prompts) * NEW_TOKEN_COUNT / measure_seconds(generate_texts)


def _read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
