"""Evaluation of a fine-tuning head on labeled examples."""

from pretrain.inference.head_pipeline import HeadPipeline
from pretrain.inference.predictor import Predictor
from pretrain.kernels.cpu.runtime import disable_malloc_trim
from pretrain.models.params import Params
from pretrain.tasks.heads.base import Scores
from pretrain.tasks.heads.encoding import EncodedDataset, encode_examples, validate_loss_coverage
from pretrain.utils.files import DataPaths
from pretrain.utils.metric_names import CONFUSION_PREFIX
from pretrain.utils.progress import ProgressCallback, ignore_progress


def evaluate_head(
    predictor: Predictor, dataset: EncodedDataset, params: Params, progress: ProgressCallback = ignore_progress
) -> Scores:
    """Return the head's metrics on `dataset`, with the mean `loss` unless that would depend on the batch."""
    outputs, loss = predictor.run_forward(params, dataset.sequences, progress, with_loss=True)
    if predictor.head.scores_generated_text:
        outputs = predictor.generate(params, [sequences[0].source for sequences in dataset.sequences], progress)
    return predictor.head.score(dataset.examples, outputs) | ({} if loss is None else {"loss": loss})


def evaluate_labeled_files(pipeline: HeadPipeline, data: DataPaths, progress: ProgressCallback) -> Scores:
    """Return the aggregate metrics, then the per-label metrics, then the number of `examples`."""
    examples = pipeline.read_labeled_examples(data)
    with disable_malloc_trim():
        dataset = encode_examples(pipeline.head, examples, "Evaluation", progress)
        validate_loss_coverage(pipeline.head, dataset, "Evaluation")
        scores = evaluate_head(pipeline.predictor, dataset, pipeline.params, progress)
    names = sorted((name for name in scores if not name.startswith(CONFUSION_PREFIX)), key=lambda name: "/" in name)
    return {name: scores[name] for name in names} | {"examples": len(examples)}
