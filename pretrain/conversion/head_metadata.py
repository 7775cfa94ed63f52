"""What a fine-tuned model stores in addition to its parameters."""

from dataclasses import dataclass, field
from typing import Any, Self

from pretrain.config.model import ModelConfig
from pretrain.data.finetuning.schema import TableSchema
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.template import SpecialTokenTemplate
from pretrain.models.task_model import Readout


def get_default_template(config: ModelConfig, tokenizer: Tokenizer, next_sentence: bool) -> SpecialTokenTemplate:
    """Return the special token template of pretraining.

    An encoder that was pretrained without sentence pairs uses its tokenizer's pair template, if that is compatible.
    """
    ids = tokenizer.special_ids
    if config.encoder_layers:
        return SpecialTokenTemplate((), (ids.eos,), (ids.eos,), has_token_types=False)
    if config.causal:
        return SpecialTokenTemplate(tuple(tokenizer.get_prompt_prefix()), (ids.bos,), (), has_token_types=False)
    template = tokenizer.get_special_token_template()
    if template and not next_sentence and (template.prefix, template.suffix) == ((ids.cls,), (ids.sep,)):
        return template.limit_token_types(config.token_types)
    return SpecialTokenTemplate((ids.cls,), (ids.sep,), (ids.sep,), has_token_types=config.token_types > 1)


@dataclass(frozen=True)
class HeadMetadata:
    """The head of a fine-tuned model, and the input format that it was trained on."""

    head_name: str
    head_config: dict[str, Any]
    """The `head.*` config values."""
    readout: Readout | None
    """None for a head that generates text."""
    template: SpecialTokenTemplate
    schema: TableSchema = field(default_factory=TableSchema)

    def to_dict(self) -> dict[str, Any]:
        """Return the form that `run.json` stores under "tuning". Its keys are part of the stored format."""
        return {
            "head": self.head_name,
            "settings": self.head_config,
            "readout": self.readout and self.readout.model_dump(mode="json"),
            "framing": self.template.to_dict(),
            "layout": self.schema.to_dict(),
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        readout = record["readout"] and Readout(**record["readout"])
        template = SpecialTokenTemplate.from_dict(record["framing"])
        return cls(record["head"], record["settings"], readout, template, TableSchema.from_dict(record["layout"]))
