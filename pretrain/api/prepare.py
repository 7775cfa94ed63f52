"""`pretrain prepare`."""

from pathlib import Path

from pretrain.config.loading import Overrides
from pretrain.config.run import load_config
from pretrain.data.readers.corpus import SPLIT_VERSION
from pretrain.data.readers.discovery import find_sources
from pretrain.data.token_store.corpus import get_source_names, read_split_version
from pretrain.data.token_store.prepare import prepare_store
from pretrain.data.token_store.store import TokenStore, is_token_store
from pretrain.distributed.environment import get_process_info
from pretrain.distributed.process_group import SINGLE_PROCESS
from pretrain.errors import UserError
from pretrain.utils.files import DataPaths, require_utf8_path, to_path
from pretrain.utils.progress import ProgressCallback, ignore_progress


def prepare(
    config: str | Path,
    data: DataPaths,
    out: str | Path,
    overrides: Overrides = (),
    *,
    split_version: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> TokenStore:
    """Tokenize text into a token store, which any number of runs can use as their `data`.

    Repeating the call resumes it. In a multi-process job, the processes share the work.

    Args:
        config: A preset name or the path of a YAML file. Its `data.*` and `tokenizer.*` keys are used.
        data: One source or a list of sources: files, directories, globs or `tfds:NAME`.
        out: The directory of the store, which may be a `gs://` path.
        overrides: Config values, as a mapping or as `key=value` strings.
        split_version: 1 selects files and splits text as version 1 stores did, so that their runs can resume on this
            store. Default: that of the store in `out`, or else 2.
        progress: Called with the progress of each stage.

    Raises:
        UserError: If the config or the data is invalid.
    """
    run_config, _ = load_config(config, overrides)
    if split_version not in (None, 1, SPLIT_VERSION):
        raise UserError(f"split_version={split_version} is not 1 or {SPLIT_VERSION}.")
    group = SINGLE_PROCESS
    if get_process_info():  # JAX is slow to import, and is needed only to reach other processes
        from pretrain.distributed.runtime import get_process_group, initialize_distributed

        initialize_distributed()
        group = get_process_group()
    names = get_source_names(data)
    if is_token_store(names[0]):
        raise UserError(f"{names[0]} is a token store already. Give it to 'train' as --data.")
    directory = require_utf8_path(to_path(out))
    version = split_version or read_split_version(directory) or SPLIT_VERSION
    sources = find_sources(names, run_config.data, [version] * len(names))
    return prepare_store(
        sources, directory, run_config.data, run_config.tokenizer, progress, process_group=group, split_version=version
    )
