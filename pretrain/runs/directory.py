"""The layout of a run directory. No file in it stores the directory's own path, so it can be moved."""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import UserError
from pretrain.utils import files

FORMAT_VERSION = 2
METADATA_FILE = "run.json"


class Run:
    """A local or `gs://` run directory. Reading from it modifies no file.

    Attributes:
        path: The absolute path of the directory.
    """

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.to_path(path).absolute()
        self.checkpoint_directory = self.path / "checkpoints"
        self.tokenizer_directory = self.path / "tokenizer"
        self.store_directory = self.path / "token-store"
        self.profile_directory = self.path / "profile"
        self.metrics_file = self.path / "metrics.jsonl"
        self.superseded_metrics_file = self.path / "metrics.superseded.jsonl"
        self.progress_file = self.path / "progress.json"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def has_checkpoints(self) -> bool:
        return any(self.checkpoint_directory.glob("step-*"))

    @property
    def has_started(self) -> bool:
        """Whether a step has been logged or saved. Until then, the config and data may change freely."""
        has_metrics = self.metrics_file.exists() and self.metrics_file.stat().st_size > 0
        return has_metrics or self.has_checkpoints or self.progress_file.exists()

    @property
    def format_version(self) -> int:
        """The stored format version of a run that has started, which it keeps for life, or else the current one."""
        if not self.has_started:
            return FORMAT_VERSION
        self.read_metadata()  # validates the file
        return json.loads((self.path / METADATA_FILE).read_bytes())["version"]

    def validate_path(self) -> None:
        """Raise a UserError if the path has a character that Orbax treats as a separator or a glob pattern."""
        if invalid := set(str(files.require_utf8_path(self.path.resolve()))) & set("\\[*?"):
            raise UserError(f"Checkpoint paths cannot contain '{min(invalid)}': {self.path}. Choose another name.")

    def get_or_create_id(self) -> str:
        """Return the ID that marks this run's checkpoints, or a new one if the run has not started."""
        return self.read_metadata()["id"] if self.has_started else uuid.uuid4().hex

    def read_metadata(self) -> dict[str, Any]:
        """Read `run.json`: the `id`, the full `config`, and the `data`, `tokenizer` and `origin` fingerprints."""
        try:
            return files.read_versioned_json(self.path / METADATA_FILE, FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
            raise UserError(f"{self.path} is not a run directory: it has no readable {METADATA_FILE}.") from error

    def write_metadata(
        self, run_id: str, config: dict[str, Any], extra_metadata: dict[str, object], resume_step: int
    ) -> None:
        """Write `run.json` and `config.yaml`. If the run has started, append `resume_step` to its `restarts`."""
        restarts = [*self.read_metadata().get("restarts", ()), resume_step] if self.has_started else []
        metadata = {"id": run_id, "config": config, **extra_metadata, "restarts": restarts}
        files.write_versioned_json(self.path / METADATA_FILE, self.format_version, metadata)
        files.write_atomically(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def save_launch_files(self, contents: dict[str, str]) -> None:
        """Save the config and plug-ins attached by the launcher, given as text by file name, under `launch/`."""
        for name, text in contents.items():
            (self.path / "launch").mkdir(exist_ok=True)
            files.write_atomically(self.path / "launch" / Path(name).name, text)

    def metrics(self) -> list[dict[str, Any]]:
        """Return the records of `metrics.jsonl` in step order, skipping any line that a crash truncated."""
        records = []
        for line in self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []:
            with suppress(ValueError):
                records.append(json.loads(line))
        return records
