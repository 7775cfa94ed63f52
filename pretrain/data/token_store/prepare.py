"""Builds a token store in three resumable stages: `plan_shard_jobs`, `run_shard_job` and `commit_store`.

Jobs write disjoint files and are idempotent. Any process that can access the input files and the store directory
can call `load_shard_plan` and run any jobs, in any order. Two processes must not run the same job at the same time.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pretrain.config.data import DataConfig, TokenizerConfig
from pretrain.data.readers.corpus import SPLIT_VERSION, CorpusReader, InputFile
from pretrain.data.readers.discovery import Source
from pretrain.data.token_store.commit import filter_validation_split, log_source_summary
from pretrain.data.token_store.file_manifest import (
    build_file_manifest,
    describe_file_change,
    get_content_keys,
)
from pretrain.data.token_store.holdout import TextChunk, compute_holdout_threshold, read_chunks
from pretrain.data.token_store.plan import ShardJob, ShardPlan, StoreSpec
from pretrain.data.token_store.store import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    TokenStore,
    compute_manifest_checksum,
    is_record_current,
)
from pretrain.data.token_store.tokenizer_sample import sample_text
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.loading import load_tokenizer, train_tokenizer
from pretrain.distributed.directory_lock import lock_directory
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import PretrainError, UserError
from pretrain.utils.files import read_versioned_json, remove_tree, to_path, write_atomically, write_versioned_json
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.progress import ProgressCallback, ProgressUpdate, ignore_progress

log = logging.getLogger(__name__)

PLAN_FILE = "plan.json"
MAX_UNDIVIDED_SHARDS = 2  # A file group that is larger than this many shards is divided among the workers.


def prepare_store(
    sources: Sequence[Source],
    directory: Path,
    data_config: DataConfig,
    tokenizer_config: TokenizerConfig,
    progress: ProgressCallback = ignore_progress,
    *,
    process_group: ProcessGroup = SINGLE_PROCESS,
    on_stale: Callable[[str], None] | None = None,
    quiet: bool = False,
    split_version: int = SPLIT_VERSION,
) -> TokenStore:
    """Build a token store, resume an interrupted build, or verify that an existing store matches the input.

    Args:
        sources: The corpus files.
        directory: The store directory, which is locked during the call.
        data_config: How to read and split the text.
        tokenizer_config: The tokenizer to load or train.
        progress: Receives progress updates.
        process_group: The processes that share the shard jobs. All of them must make this call.
        on_stale: Called with a description of the difference if the existing store was built from other input.
            The store is rebuilt if the callback returns.
        quiet: Log only warnings.
        split_version: 1 to load the tokenizer and keep the validation split as version 1 did. Each source has its own.

    Raises:
        UserError: If the input is invalid, or if the store is stale and `on_stale` is None.
        PretrainError: If the store cannot be written.
    """
    spec = StoreSpec(sources, directory, data_config, tokenizer_config, split_version)
    for source in sources:
        if not next(spec.read_chunks(source), None):
            raise UserError(f"The source '{source.name}' contains no text.")

    source_sizes = [source.size for source in sources]
    process_group.assert_same_on_all(spec.store_config | {"the size of each source": source_sizes})
    with lock_directory(directory, MANIFEST_FILE, "shards", process_group):
        if process_group.run_on_primary(lambda: _is_store_reusable(spec, on_stale, progress)):
            return _open_store(directory)
        try:
            process_group.run_on_primary(lambda: plan_shard_jobs(spec, process_group.size, progress))
            hashing_progress = ignore_progress if process_group.is_primary else progress
            get_plan = cache(lambda: load_shard_plan(directory, sources, hashing_progress))
            process_group.run_on_all(lambda: bool(get_plan()))  # An error on one process must reach all of them.
            plan = get_plan()
            process_group.run_on_all(lambda: _run_assigned_jobs(plan, process_group, progress))
            commit_store(plan, progress, quiet, process_group)
        except OSError as error:
            raise PretrainError(f"Cannot write to {directory}: {error}. Completed shards are kept.") from error
    return _open_store(directory)


def _open_store(directory: Path) -> TokenStore:
    store = TokenStore(directory)
    store.check_unknown_tokens()
    return store


def plan_shard_jobs(spec: StoreSpec, worker_count: int = 1, progress: ProgressCallback = ignore_progress) -> None:
    """Hash the input files, save the tokenizer (training it if necessary) and write `plan.json`.

    The caller must hold the directory lock until `commit_store` returns. `worker_count` is the number of jobs
    into which each large file group is divided; it does not affect the committed store.
    """
    (spec.directory / "shards").mkdir(exist_ok=True)
    write_atomically(spec.directory / "shards" / ".keep", "")  # A bucket has no empty directories.
    manifest = build_file_manifest(spec.sources, [], progress)
    thresholds = [
        compute_holdout_threshold(chunks, spec.data_config.holdout) for chunks in map(spec.read_chunks, spec.sources)
    ]
    tokenizer = spec.tokenizer or _train_or_load_tokenizer(spec, thresholds, progress)
    tokenizer.save(spec.directory / "tokenizer")

    key_prefix = (tokenizer.fingerprint, spec.data_config.get_store_config())
    shard_size = int(spec.data_config.shard_mb * 1e6)
    groups, preceding_bytes = [], 0
    jobs_by_key: dict[str, list[ShardJob]] = {}  # Groups with equal content share shards, which only one may write.
    for source_index, (source, threshold) in enumerate(zip(spec.sources, thresholds, strict=True)):
        for start, stop, size in _group_files(source, shard_size):
            key = compute_fingerprint(
                source.split_version, *key_prefix, threshold, get_content_keys(manifest[source_index][start:stop])
            )
            groups.append(ShardJob(key, source_index, start, stop, threshold, preceding_bytes))
            stride = worker_count if size > MAX_UNDIVIDED_SHARDS * shard_size else 1
            jobs_by_key.setdefault(key, [groups[-1]._replace(offset=offset, stride=stride) for offset in range(stride)])
            preceding_bytes += size
    record = {
        "config": spec.store_config,
        "split_version": spec.split_version,
        "source_names": [source.name for source in spec.sources],
        "source_versions": [source.split_version for source in spec.sources],
        "files": manifest,
        "groups": [group._asdict() for group in groups],
        "jobs": [job._asdict() for jobs in jobs_by_key.values() for job in jobs],
    }
    write_versioned_json(spec.directory / PLAN_FILE, FORMAT_VERSION, record)


def load_shard_plan(
    directory: Path, sources: Sequence[Source] | None = None, progress: ProgressCallback = ignore_progress
) -> ShardPlan:
    """Load the plan that `plan_shard_jobs` wrote.

    Args:
        directory: The store directory.
        sources: This host's paths to the input files. Default: the planned paths.
        progress: Receives progress updates while files are hashed.

    Raises:
        UserError: If an input file differs from the planned one.
    """
    record = read_versioned_json(directory / PLAN_FILE, FORMAT_VERSION)
    manifest = record["files"]
    if sources is None:
        sources = [
            Source(name, [InputFile(to_path(file["path"]), file["format"]) for file in files], version)
            for name, version, files in zip(record["source_names"], record["source_versions"], manifest, strict=True)
        ]
    # On a shared file system the metadata stamps match, so no file is hashed again.
    local_manifest = build_file_manifest(sources, manifest, progress)
    if change := describe_file_change(manifest, local_manifest):
        raise UserError(f"{directory / PLAN_FILE} is out of date, or the hosts disagree on the data: {change}.")
    groups, jobs = ([ShardJob(**job) for job in record[key]] for key in ("groups", "jobs"))
    return ShardPlan(
        directory, sources, record["config"], record["split_version"], manifest, local_manifest, groups, jobs
    )


def run_shard_job(plan: ShardPlan, job: ShardJob, progress: ProgressCallback = ignore_progress) -> None:
    """Write the missing shards of `job`. An undivided job also marks its group complete by writing `KEY.json`."""
    record_path = plan.directory / "shards" / f"{job.key}.json"
    if is_record_current(record_path):
        return
    reader, file_index = CorpusReader(plan.data_config, plan.sources[job.source_index].split_version), job.file_start

    def verify_current_file() -> None:
        plan.verify_files(job.source_index, file_index, file_index + 1)

    def read_group_chunks() -> Iterator[TextChunk]:
        nonlocal file_index
        done_bytes = job.preceding_bytes
        for file_index in range(job.file_start, job.file_stop):
            file = plan.sources[job.source_index].files[file_index]
            for index, chunk in enumerate(read_chunks([file], reader, job.holdout_threshold)):
                if index % 256 == 0:  # Stay below the total, which would signal that the stage is finished.
                    position = min(done_bytes + reader.position, plan.total_bytes - 1)
                    progress(ProgressUpdate("Tokenizing", position, plan.total_bytes))
                yield chunk
            verify_current_file()
            done_bytes += file.size

    shards = plan.shard_tokenizer.write_shards(
        job.key, read_group_chunks(), job.offset, job.stride, verify_current_file
    )
    if job.stride == 1:
        write_versioned_json(record_path, FORMAT_VERSION, {"shards": shards, "counts": reader.counts})


def commit_store(
    plan: ShardPlan,
    progress: ProgressCallback = ignore_progress,
    quiet: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> None:
    """Write any missing shards, filter the validation split, remove stale files, and write `store.json`.

    Call this on all processes of `process_group`, once no job is running.
    """
    sources = process_group.run_on_primary(lambda: _collect_source_records(plan, progress))
    if plan.split_version > 1:
        filter_validation_split(plan.directory, sources, plan.tokenizer.vocab_size, process_group)
    progress(ProgressUpdate("Tokenizing", plan.total_bytes, plan.total_bytes))

    def write_manifest() -> None:
        for index, (source, files) in enumerate(zip(sources, plan.file_manifest, strict=True)):
            plan.verify_files(index, 0, len(files))
            source["files"] = files
        _remove_stale_files(plan)
        manifest: dict[str, Any] = {
            "tokenizer": plan.tokenizer.fingerprint,
            "settings": plan.store_config,
            "sources": sources,
        }
        manifest |= {"split_version": plan.split_version, "checksum": compute_manifest_checksum(sources)}
        (plan.directory / PLAN_FILE).unlink()  # First, so that a crash cannot leave a plan in a committed store.
        write_versioned_json(plan.directory / MANIFEST_FILE, FORMAT_VERSION, manifest)
        for source in sources:
            log_source_summary(source, quiet)

    process_group.run_on_primary(write_manifest)


def _collect_source_records(plan: ShardPlan, progress: ProgressCallback) -> list[dict[str, Any]]:
    """Finish every file group. A divided one is read once more, without tokenizing, for its statistics."""
    sources: list[dict[str, Any]] = [
        {"name": source.name, "split_version": source.split_version, "counts": Counter(), "shards": []}
        for source in plan.sources
    ]
    for group in plan.groups:
        run_shard_job(plan, group, progress)
        group_record = read_versioned_json(plan.directory / "shards" / f"{group.key}.json", FORMAT_VERSION)
        sources[group.source_index]["shards"] += group_record["shards"]
        sources[group.source_index]["counts"].update(group_record["counts"])
    return sources


def _run_assigned_jobs(plan: ShardPlan, process_group: ProcessGroup, progress: ProgressCallback) -> None:
    """Run this process's jobs. Round-robin assignment gives each process one job of every divided group."""
    for job in plan.jobs[process_group.index :: process_group.size]:
        run_shard_job(plan, job, progress)


def _group_files(source: Source, max_size: int) -> Iterator[tuple[int, int, int]]:
    """Yield `(start, stop, size)` for runs of files of at most `max_size` bytes. A larger file is its own group."""
    start, size = 0, 0
    for index, file in enumerate(source.files):
        if size and size + file.size > max_size:
            yield start, index, size
            start, size = index, 0
        size += file.size
    yield start, len(source.files), size


def _remove_stale_files(plan: ShardPlan) -> None:
    """Remove the shards that earlier attempts built from other input, and cached SentencePiece models."""
    keys = {group.key for group in plan.groups}
    for path in list((plan.directory / "shards").iterdir()):
        match = re.fullmatch(r"([0-9a-f]{32})(-\d+|\.json|\.model)", path.name)
        if match and match[1] not in keys:
            if path.is_dir():
                remove_tree(path)
            else:
                path.unlink()


def _is_store_reusable(spec: StoreSpec, on_stale: Callable[[str], None] | None, progress: ProgressCallback) -> bool:
    """Return whether an up-to-date store exists. Deletes the manifest of a stale store if `on_stale` returns."""
    directory = spec.directory
    if not (directory / MANIFEST_FILE).exists():
        return False
    if not (change := _describe_change(TokenStore(directory), spec, progress)):
        return True
    if not on_stale:
        raise UserError(f"{directory} was prepared from other input: {change}. Choose another --out, or delete it.")
    on_stale(change)
    (directory / MANIFEST_FILE).unlink()
    return False


def _describe_change(store: TokenStore, spec: StoreSpec, progress: ProgressCallback) -> str | None:
    if store.split_version != spec.split_version:
        return f"its split version is {store.split_version}, not {spec.split_version}"
    if spec.tokenizer and spec.tokenizer.fingerprint != store.tokenizer.fingerprint:
        return "tokenizer.path refers to a different tokenizer"
    for key, value in spec.store_config.items():
        if key not in store.config:
            return "tokenizer.path was set"
        if store.config[key] != value:
            return f"{key} was {store.config[key]} and is now {value}"
    old_manifest = [source["files"] for source in store.sources]
    return describe_file_change(old_manifest, build_file_manifest(spec.sources, old_manifest, progress))


def _train_or_load_tokenizer(spec: StoreSpec, thresholds: list[float], progress: ProgressCallback) -> Tokenizer:
    """Train a tokenizer, unless an interrupted attempt already trained one on the same sample."""
    config = spec.tokenizer_config
    progress(ProgressUpdate("Training the tokenizer", 0, 1))
    sample = sample_text(spec.sources, thresholds, spec.data_config, int(config.sample_mb * 1e6))
    suffix = "json" if config.kind == "word" else "model"
    cache_path = spec.directory / "shards" / f"{compute_fingerprint(config.get_store_config(), sample)}.{suffix}"
    if not cache_path.exists():
        write_atomically(cache_path, train_tokenizer(sample, config).serialized_model)
    progress(ProgressUpdate("Training the tokenizer", 1, 1))
    tokenizer = load_tokenizer(cache_path)
    if tokenizer.vocab_size < config.vocab_size and config.kind != "word":
        log.warning("The text yields only %d of tokenizer.vocab_size=%d", tokenizer.vocab_size, config.vocab_size)
    return tokenizer
