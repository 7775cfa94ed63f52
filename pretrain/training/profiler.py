"""Records a JAX profiler trace of a range of steps."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

log = logging.getLogger(__name__)


class Profiler(ExitStack):
    """Traces `steps` into `directory`. Leaving its `with` block also ends a trace that an error interrupted."""

    def __init__(self, steps: range, directory: Path) -> None:
        super().__init__()
        self.steps, self.directory = steps, directory / f"process-{jax.process_index()}"
        self._is_tracing = False

    def begin_step(self, step: int, previous_outputs: Any) -> None:
        """Start or stop the trace. Waiting for `previous_outputs` keeps the work of other steps out of it."""
        if (step in self.steps) == self._is_tracing:
            return
        jax.block_until_ready(previous_outputs)
        self._is_tracing = not self._is_tracing
        if not self._is_tracing:
            self.close()
            return
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing Python would slow the loop that it measures
        local_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))  # JAX cannot write to a bucket
        self.callback(self._copy_trace, local_directory)
        self.enter_context(jax.profiler.trace(local_directory, profiler_options=options))

    def _copy_trace(self, local_directory: Path) -> None:
        for file in filter(Path.is_file, local_directory.rglob("*")):
            destination = self.directory / file.relative_to(local_directory).as_posix()
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(file.read_bytes())
        log.info(f"Profiler trace written to {self.directory}")
