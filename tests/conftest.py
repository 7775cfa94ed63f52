import gc
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TRITON_INTERPRET"] = "1"  # see support/triton_interpreter.py
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Most of the suite's time is compilation, and its models are too small to gain from optimized code.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import hypothesis
import pytest

import pretrain
from tests.support.corpus import write_corpus
from tests.support.runs import TINY_OVERRIDES

gc.set_threshold(100_000)  # as the CLI does
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def configure_jax(tmp_path_factory):
    """Configure JAX as a run does, with one temporary compilation cache for all workers and subprocesses."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str((base.parent if base.name.startswith("popen") else base) / "xla")
    )
    import jax

    from pretrain.distributed import runtime

    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    runtime.configure_jax()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def store(corpus, tmp_path_factory):
    return pretrain.prepare("gpt2-tiny", corpus, tmp_path_factory.mktemp("store"), TINY_OVERRIDES)


@pytest.fixture(scope="session")
def tokenizer(store):
    return store.tokenizer
