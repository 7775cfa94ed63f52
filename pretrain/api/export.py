"""`pretrain.export`: write a model in the format of another tool."""

import logging
from pathlib import Path

from pretrain.config.parsing import normalize_choice
from pretrain.conversion.huggingface.exporter import export_huggingface
from pretrain.conversion.stablehlo import export_stablehlo
from pretrain.conversion.word2vec import export_word2vec
from pretrain.errors import UserError
from pretrain.inference.loading import ModelName, open_model
from pretrain.utils.files import is_gcs_path, require_utf8_path, to_local_path

log = logging.getLogger(__name__)

# The dtypes of each format. The first is the default.
DTYPES = {"hf": ("float32", "bfloat16"), "gguf": ("f16", "q8_0"), "stablehlo": ("float32",), "word2vec": ("float32",)}


def export(
    model: ModelName,
    out: str | Path,
    format: str = "hf",
    *,
    dtype: str | None = None,
    step: int | None = None,
    shard_mb: float = 1000,
) -> Path:
    """Export the model that `load` returns for the same arguments, and verify the result.

    The output is created atomically, and replaces only an unmodified earlier export. After multi-process training,
    call this function on one process only.

    Args:
        model: A run directory, a Hugging Face model directory or a Hugging Face Hub name.
        out: A local path: a directory for "hf" and "stablehlo", a file for "gguf" and "word2vec".
        format: "hf", "gguf", "stablehlo" or "word2vec".
        dtype: The dtype of the stored weights: "float32" (default) or "bfloat16" for "hf", and "f16" (default) or
            "q8_0" for "gguf". The other formats store "float32".
        step: The checkpoint of a run. Default: the latest, or the best one of a fine-tuning run.
        shard_mb: The maximum size of a safetensors shard, in megabytes.

    Returns:
        The absolute path of the export.

    Raises:
        UserError: If an argument is invalid, the format cannot represent the model, or `out` contains other data.
        PretrainError: If the output cannot be written, or fails verification.
    """
    format = format.lower()
    if format not in DTYPES:
        raise UserError(f"There is no format '{format}'. Choose from: {', '.join(DTYPES)}.")
    dtype = normalize_choice(dtype) if dtype else DTYPES[format][0]
    if dtype not in DTYPES[format]:
        raise UserError(f"The {format} format has no dtype '{dtype}'. Choose from: {', '.join(DTYPES[format])}.")
    if is_gcs_path(out):
        raise UserError(f"An export cannot be written to a bucket. Set --out to a local path, and copy it to {out}.")
    source = open_model(model, step)
    output_path = require_utf8_path(to_local_path(out).resolve())
    if format == "hf":
        export_huggingface(source, output_path, dtype, shard_mb * 1e6)
    elif format == "stablehlo":
        export_stablehlo(source, output_path, shard_mb * 1e6)
    elif format == "word2vec":
        export_word2vec(source, output_path)
    else:
        from pretrain.conversion.gguf.export import export_gguf

        export_gguf(source, output_path, dtype)
    if source.step is not None:
        log.info(f"Exported the checkpoint of step {source.step:,}")
    return output_path
