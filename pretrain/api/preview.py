"""`pretrain.preview`: the first training rows of a run, as text."""

import tempfile
from pathlib import Path

import numpy as np

from pretrain.config.loading import Overrides, parse_overrides
from pretrain.config.run import load_config
from pretrain.data.token_store.corpus import open_corpus
from pretrain.data.token_store.store import TRAIN_SPLIT
from pretrain.errors import UserError
from pretrain.tasks.formatting import format_documents
from pretrain.tasks.heads.encoding import format_examples
from pretrain.tasks.heads.registry import Plugins
from pretrain.tasks.objectives.registry import create_objective, validate_objective
from pretrain.training.finetune_setup import build_finetune_setup
from pretrain.utils.files import DataPaths
from pretrain.utils.progress import ProgressCallback, ignore_progress

MAX_ROWS = 10_000


def preview(
    config: str | Path,
    data: DataPaths,
    overrides: Overrides = (),
    *,
    head: str | None = None,
    rows: int = 2,
    plugins: Plugins = (),
    progress: ProgressCallback = ignore_progress,
) -> str:
    """Format the inputs and targets of the first rows that `train` or `finetune` would use.

    Args:
        config: A preset name or a YAML file. With `head`, the model to fine-tune, as `start_from` of `finetune`.
        data: The training data. Raw text is tokenized in full, into a temporary directory.
        overrides: Config overrides, as a mapping or as `key=value` strings.
        head: The name of a head, to preview fine-tuning instead of pretraining.
        rows: The number of rows to format.
        plugins: Python files that register heads.
        progress: Receives progress updates.

    Returns:
        One section for each document or sequence, separated by blank lines.

    Raises:
        UserError: If the config or the data is invalid.
    """
    if not 1 <= rows <= MAX_ROWS:
        raise UserError(f"rows={rows} is out of range. Use 1 to {MAX_ROWS:,}.")
    if head:
        setup = build_finetune_setup(head, config, data, None, parse_overrides(overrides), plugins, progress)
        return "\n\n".join(format_examples(setup.head, setup.train_dataset, setup.create_sampler(), rows))
    run_config, explicit_keys = load_config(config, overrides)
    validate_objective(run_config.objective, run_config.model)
    with tempfile.TemporaryDirectory(prefix="pretrain-") as directory:
        corpus, run_config = open_corpus(data, run_config, explicit_keys, Path(directory), progress)
        objective = create_objective(run_config.objective, corpus.tokenizer, run_config.seq_len)
        dataset = objective.create_dataset(corpus.get_shards(TRAIN_SPLIT), run_config.seed, run_config.data.weights)
        return "\n\n".join(format_documents(dataset.build_rows(np.arange(rows)), objective.tokenizer))
