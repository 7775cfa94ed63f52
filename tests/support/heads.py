"""The setup of a fine-tuning run, which needs no compilation."""

from pretrain.runs.directory import FORMAT_VERSION
from pretrain.training.finetune_setup import build_finetune_setup
from pretrain.utils.progress import ignore_progress
from tests.support.finetuning import FINETUNE_OVERRIDES, SMALL_MODEL_OVERRIDES, write_jsonl

PRESETS_BY_HEAD = {"instruct": "gpt2-tiny", "seq2seq": "t5-tiny"}


def build_setup(directory, head, train_records, eval_records=None, overrides=(), format_version=FORMAT_VERSION):
    """Write the records to `directory`, and return the `FinetuneSetup` of a tiny model with random weights."""
    train_file = write_jsonl(directory / "train.jsonl", train_records)
    eval_file = eval_records and write_jsonl(directory / "eval.jsonl", eval_records)
    overrides = FINETUNE_OVERRIDES | SMALL_MODEL_OVERRIDES | dict(overrides)
    preset = PRESETS_BY_HEAD.get(head, "bert-tiny")
    return build_finetune_setup(
        head, preset, train_file, eval_file, overrides, (), ignore_progress, format_version=format_version
    )
