"""The files with which sentence-transformers turns a backbone into an embedding model."""

from pathlib import Path

from pretrain.config.model import ModelConfig
from pretrain.conversion.source import ModelSource
from pretrain.errors import UserError
from pretrain.models.task_model import PoolerType, Pooling, Readout
from pretrain.utils.files import read_json, write_json

MODULES_FILE = "modules.json"
CONFIG_FILE = "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
MODULE_FILE_PATTERNS = (MODULES_FILE, CONFIG_FILE, PROMPTS_FILE, "*_Pooling/config.json")
POOLING_NAMES: dict[Pooling, tuple[str, str]] = {  # the flag in older versions, and `pooling_mode` in newer ones
    "first": ("pooling_mode_cls_token", "cls"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "max": ("pooling_mode_max_tokens", "max"),
    "last": ("pooling_mode_lasttoken", "lasttoken"),
}


def write_modules(source: ModelSource, readout: Readout, directory: Path) -> None:
    """Write the module files in the older sentence-transformers layout, which newer versions also read."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if readout.unit_length else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module_type}"}
        for index, (module_type, path) in enumerate(paths.items())
    ]
    write_json(directory / MODULES_FILE, modules)
    write_json(directory / CONFIG_FILE, {"max_seq_length": source.max_input_length, "do_lower_case": False})
    (directory / "1_Pooling").mkdir()
    flags = {flag: pooling == readout.pooling for pooling, (flag, _) in POOLING_NAMES.items()}
    write_json(directory / "1_Pooling" / "config.json", {"word_embedding_dimension": source.config.width} | flags)


def read_embedding_readout(directory: Path, config: ModelConfig, neck: PoolerType | None) -> Readout:
    """Read the pooling and normalization modules. A bare backbone gets the default of sentence-transformers."""
    if not (directory / MODULES_FILE).exists():
        return Readout(kind="embedding", neck=neck, pooling="last" if config.causal else "mean")
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read_json(directory / MODULES_FILE, list)}
    pooling_config = read_json(directory / paths["Pooling"] / "config.json") if "Pooling" in paths else {}
    modes = {key for key, value in pooling_config.items() if key.startswith("pooling_mode_") and value}
    modes = modes or {str(pooling_config.get("pooling_mode"))}
    pooling = next((pooling for pooling, names in POOLING_NAMES.items() if modes <= set(names)), None)
    unsupported = [*(paths.keys() - {"Transformer", "Pooling", "Normalize"}), *(() if pooling else modes)]
    for file_name, key in ((CONFIG_FILE, "do_lower_case"), (PROMPTS_FILE, "default_prompt_name")):
        if (directory / file_name).exists() and read_json(directory / file_name).get(key):
            unsupported.append(key)
    if unsupported:
        raise UserError(f"{directory} uses unsupported sentence-transformers features: {', '.join(unsupported)}.")
    return Readout(kind="embedding", neck=neck, pooling=pooling, unit_length="Normalize" in paths)


def read_max_seq_length(directory: Path) -> int | None:
    return read_json(directory / CONFIG_FILE).get("max_seq_length") if (directory / CONFIG_FILE).exists() else None
