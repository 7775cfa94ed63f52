"""No background thread may use a device: on a GPU, its transfer can break a stream capture on the main thread."""

import threading
from unittest import mock

import pytest
from jax._src.interpreters import pxla

import pretrain
from tests.support.runs import train_tiny


@pytest.fixture
def transfer_threads():
    """Record the thread of each transfer to a device."""
    threads, transfer = [], pxla.batched_device_put

    def record_transfer(*arguments, **options):
        threads.append(threading.current_thread().name)
        return transfer(*arguments, **options)

    with mock.patch.object(pxla, "batched_device_put", record_transfer):
        yield threads


def test_training_and_finetuning_transfer_only_on_the_calling_thread(store, tmp_path, transfer_threads):
    train_tiny("bert-tiny", store, tmp_path / "pretrained", device_count=2)  # it also evaluates and saves
    rows = [f"river stone {index},{index % 2}\n" for index in range(40)]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    overrides = {"steps": 3, "model.layers": 1, "model.width": 32, "tokenizer.path": store.path}
    pretrain.finetune("classification", "bert-tiny", tmp_path / "train.csv", tmp_path / "finetuned", overrides)
    assert set(transfer_threads) == {threading.current_thread().name}
