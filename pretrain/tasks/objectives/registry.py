"""The registry of pretraining objectives, selected by `objective.name`."""

from pretrain.config.model import MODEL_TYPES, ModelConfig
from pretrain.config.objective import ObjectiveConfig
from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError
from pretrain.tasks.objectives.base import Objective
from pretrain.tasks.objectives.causal_lm import CausalLM
from pretrain.tasks.objectives.masked_lm import MaskedLM
from pretrain.tasks.objectives.span_corruption import SpanCorruption
from pretrain.tasks.objectives.word2vec import Cbow, SkipGram
from pretrain.utils.registry import Registry

OBJECTIVES: Registry[type[Objective]] = Registry("objective")
OBJECTIVES.register("causal")(CausalLM)
OBJECTIVES.register("masked")(MaskedLM)
OBJECTIVES.register("spans")(SpanCorruption)
OBJECTIVES.register("skip_gram")(SkipGram)
OBJECTIVES.register("cbow")(Cbow)


def create_objective(config: ObjectiveConfig, tokenizer: Tokenizer, seq_len: int) -> Objective:
    """Instantiate the objective named by `config.name`."""
    return OBJECTIVES[config.name](config, tokenizer, seq_len)


def validate_objective(config: ObjectiveConfig, model_config: ModelConfig) -> None:
    """Raise UserError if the objective cannot train this type of model, or if `config` sets a key that it ignores."""
    objective_class = OBJECTIVES[config.name]
    if model_config.image_size:
        raise UserError("An image model cannot be pretrained on text. Use 'pretrain finetune --from'.")
    if objective_class.model_type != (model_type := model_config.model_type):
        raise UserError(
            f"objective.name={config.name} needs {MODEL_TYPES[objective_class.model_type].required_keys}. Set that "
            f"too, or train this {model_type} model with objective.name={MODEL_TYPES[model_type].objective}."
        )
    objective_class.validate_config(config)
