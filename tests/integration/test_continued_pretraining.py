"""`train --from RUN`, and the checks that precede the first step."""

import json
import logging
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

import pretrain
from pretrain.config.run import load_config
from pretrain.errors import UserError
from pretrain.training import resume
from pretrain.training.train_step import TrainStep
from tests.support.corpus import write_corpus
from tests.support.runs import TINY_OVERRIDES, get_metric_values, read_directory, train_tiny, use_devices


@contextmanager
def record_rows():
    """Yield a list that receives the tokens of every row that is trained on."""
    rows, run_step = [], TrainStep.__call__

    def record_batch(train_step, state, batch, learning_rate):
        rows.extend(map(tuple, batch["tokens"].reshape(-1, batch["tokens"].shape[-1]).tolist()))
        return run_step(train_step, state, batch, learning_rate)

    with mock.patch.object(TrainStep, "__call__", record_batch):
        yield rows


@pytest.fixture(scope="module")
def parent(corpus, tmp_path_factory):
    """A run on raw text, and its rows."""
    with record_rows() as rows:
        return train_tiny("gpt2-tiny", corpus, tmp_path_factory.mktemp("parent")).path, rows


def test_train_from_run_reads_unseen_rows_and_resumes_without_it(parent, corpus, tmp_path, caplog):
    source = shutil.copytree(parent[0], tmp_path / "source")
    with record_rows() as rows, caplog.at_level(logging.INFO, "pretrain"):
        child = train_tiny("gpt2-tiny", corpus, tmp_path / "child", start_from=source)
    assert "in earlier runs" in caplog.text
    shutil.rmtree(source)
    with record_rows() as later_rows:
        shutil.copytree(child, tmp_path / "copy")
        train_tiny("gpt2-tiny", corpus, tmp_path / "grandchild", {"data.weights": [1]}, start_from=child)
    assert len({*parent[1], *rows, *later_rows}) == 3 * 48

    shutil.rmtree(tmp_path / "copy" / "checkpoints" / "step-00000006")
    with record_rows() as resumed_rows:
        train_tiny("llama-tiny", corpus, tmp_path / "copy", get_optimizer_overrides(child))
    assert resumed_rows == rows[32:]


def get_optimizer_overrides(run):
    return {f"optimizer.{key}": value for key, value in run.read_metadata()["config"]["optimizer"].items()}


def test_train_from_run_without_stored_order_reads_unseen_rows(parent, corpus, tmp_path, caplog):
    source = shutil.copytree(parent[0], tmp_path / "source")
    metadata = json.loads((source / "run.json").read_text())
    expected = metadata.pop("data_order") | {"row_count": 48}
    (source / "run.json").write_text(json.dumps(metadata | {"version": 1}))
    with mock.patch("pretrain.api.train.build_trainer"), mock.patch("pretrain.api.train.run_training") as run_training:
        run_training.return_value.dropped_tokens = 0
        train_tiny("gpt2-tiny", corpus, tmp_path / "child", start_from=source)
    assert run_training.call_args.args[2]["data_history"] == [expected]


def test_train_from_run_accepts_only_its_tokenizer(parent, corpus, tmp_path):
    store = pretrain.prepare("gpt2-tiny", write_corpus(tmp_path / "text", 20), tmp_path / "store", TINY_OVERRIDES)
    with pytest.raises(UserError, match="is not the tokenizer of the model given to --from"):
        train_tiny("gpt2-tiny", corpus, tmp_path / "run", {"tokenizer.path": store.path}, start_from=parent[0])
    with use_devices(1):
        overrides = {"steps": 1, "tokenizer.path": parent[0] / "token-store"}
        run = pretrain.train(parent[0] / "config.yaml", corpus, tmp_path / "run", overrides, start_from=parent[0])
        pretrain.train(run.path / "config.yaml", corpus, run)
        with pytest.raises(UserError, match="is not the tokenizer"):
            pretrain.train(run.path / "config.yaml", corpus, run, {"tokenizer.path": store.path})


def test_logged_maxima_cover_unlogged_steps_across_resume(parent, corpus, tmp_path):
    run = train_tiny("gpt2-tiny", corpus, tmp_path, {"log_every": 3})
    shutil.rmtree(run.checkpoint_directory / "step-00000006")  # step 4 is saved, and not logged
    train_tiny("gpt2-tiny", corpus, tmp_path, {"log_every": 3})
    for name in ("loss", "gradient_norm"):
        values = get_metric_values(parent[0], name)
        assert get_metric_values(run, f"max_{name}") == [max(values[:3]), max(values[3:])]


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("gpt2-tiny", {"optimizer.warmup": 7}, "optimizer.warmup=7 exceeds the run's 6 steps"),
        ("gpt2-tiny", {"model.family": "llama"}, "model.family=llama cannot represent"),
        ("gpt2-tiny", {"optimizer.weight_decay": 1e4}, "would erase the weights"),
        ("bert-tiny", {"objective.mask_rate": 1e-4}, "masks less than one"),
        ("gpt2-tiny", {"batch_size": 2**24, "seq_len": 2**16, "model.max_positions": 2**16}, "GiB for the batches"),
        ("gpt2-tiny", {"model.width": 2**20}, "The model .* needs at least"),
        ("gpt2-tiny", {"model.max_positions": 2**31 - 1, "model.width": 4096}, "The model .* needs at least"),
    ],
)
def test_train_with_unusable_config_raises_before_tokenization(corpus, tmp_path, preset, overrides, message):
    with pytest.raises(UserError, match=message):
        train_tiny(preset, corpus, tmp_path, overrides)
    assert not any(read_directory(tmp_path).values())


def test_train_word2vec_without_context_words_raises(store, tmp_path):
    with pytest.raises(UserError, match="No word has a context word"), use_devices(1):
        pretrain.train("word2vec", store.path, tmp_path, {"objective.subsample": 1e-30})


def test_resolve_warmup_keeps_value_of_version_1_run(parent, tmp_path):
    run = pretrain.Run(shutil.copytree(parent[0], tmp_path / "run"))
    metadata = json.loads((run.path / "run.json").read_text())
    metadata["config"]["optimizer"]["warmup"] = 4000
    (run.path / "run.json").write_text(json.dumps(metadata | {"version": 1}))
    for warmup in (4000, 0.04):
        config = load_config(run.path / "config.yaml", {"optimizer.warmup": warmup})[0]
        resume.validate_config(run, config)
        assert resume.resolve_warmup(run, config, 6).optimizer.warmup == 4000


def test_train_from_model_on_version_1_store_with_other_ids_raises(parent, corpus, tmp_path):
    """LlamaTokenizer rebuilds the pipeline of tokenizer.json, which version 1 used as it was."""
    model_directory = pretrain.export(parent[0], tmp_path / "model")
    (model_directory / "pretrain_tokenizer.json").unlink()
    config_path = model_directory / "tokenizer_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tokenizer_class": "LlamaTokenizer"}))
    overrides = TINY_OVERRIDES | {"tokenizer.path": model_directory}
    store = pretrain.prepare("gpt2-tiny", corpus, tmp_path / "store", overrides, split_version=1)
    with pytest.raises(UserError, match="has other token ids than the model given to --from"):
        train_tiny("gpt2-tiny", store, tmp_path / "run", start_from=model_directory)
