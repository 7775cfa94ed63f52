"""Commands that run or export a trained model."""

import itertools
import json
from typing import Annotated, Any

from typer import FileText, Option, Typer

import pretrain
from pretrain.cli.options import DataOption, JsonOption, ModelArgument, OverridesArgument, PluginsOption, StepOption
from pretrain.cli.progress import print_metrics, show_progress
from pretrain.errors import UserError

app = Typer()


@app.command()
def generate(
    model: ModelArgument,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Generate from this text. If repeated, the output is JSON Lines."),
    ] = None,
    conversation: Annotated[
        FileText | None,
        Option(metavar="FILE", encoding="utf-8-sig", help="Reply to a JSON object with messages and optional tools."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="Generate at most this many tokens. Default: 64, or the limit of a seq2seq head.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Sample at this temperature; 0 is greedy. Default: 1, or 0 for an encoder-decoder.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample only from the k most probable tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample only from the top tokens with this cumulative probability.")] = 1.0,
    seed: Annotated[int, Option(help="Use this random seed for sampling.")] = 0,
    beams: Annotated[int | None, Option(help="Use beam search with this many beams instead of sampling.")] = None,
    length_penalty: Annotated[float | None, Option(help="Higher values make beam search favor longer outputs.")] = None,
    dtype: Annotated[
        str, Option(metavar="float32|bfloat16", help="Compute in this data type. bfloat16 is faster for a batch.")
    ] = "float32",
    step: StepOption = None,
) -> None:
    """Generate text. A decoder continues the prompt, an encoder-decoder encodes it, and an encoder fills in [MASK]."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options = {"max_tokens": max_tokens, "beams": beams, "length_penalty": length_penalty, "dtype": dtype, **sampling}
    options = {name: value for name, value in options.items() if value is not None}
    if bool(prompt := prompt or []) == bool(conversation):
        raise UserError("Pass either --prompt or --conversation.")
    first_prompt = _read_conversation(conversation) if conversation else prompt[0]
    with show_progress():
        loaded_model = pretrain.load(model, step)
        if len(prompt) > 1:
            for source, text in zip(prompt, loaded_model.generate(prompt, **options), strict=True):
                print(json.dumps({"prompt": source, "text": text}, ensure_ascii=False))
            return
        chunks = loaded_model.stream(first_prompt, **options)
    for chunk in itertools.chain(prompt if loaded_model.is_base_decoder else [], chunks, "\n"):
        print(chunk, end="", flush=True)


def _read_conversation(file: FileText) -> dict[str, Any]:
    try:
        record = json.load(file)
    except ValueError as error:
        raise UserError(f"--conversation {file.name} is not one JSON value ({error}).") from error
    return record if isinstance(record, dict) else {"messages": record}


@app.command()
def evaluate(
    model: ModelArgument,
    data: DataOption,
    as_json: JsonOption = False,
    step: StepOption = None,
    plugins: PluginsOption = None,
    overrides: OverridesArgument = None,
) -> None:
    """Evaluate a model.

    The data is text for a language model, labeled examples for a fine-tuned model, and an analogy or similarity
    benchmark for word vectors.
    """
    with show_progress() as progress:
        metrics = pretrain.load(model, step, plugins=plugins or ()).evaluate(data, overrides or (), progress=progress)
    print_metrics(metrics, as_json)


@app.command()
def predict(
    model: ModelArgument,
    data: Annotated[list[str], Option(metavar="FILE", help="Read a table, or one text per line. Can be repeated.")],
    step: StepOption = None,
    plugins: PluginsOption = None,
    overrides: OverridesArgument = None,
) -> None:
    """Run a fine-tuned model on examples. The predictions are printed as JSON Lines, in input order."""
    with show_progress() as progress:
        loaded_model = pretrain.load(model, step, plugins=plugins or ())
        for path in data:
            for prediction in loaded_model.iterate_predictions(path, overrides or (), progress=progress):
                print(json.dumps(prediction, ensure_ascii=False))


@app.command()
def export(
    model: ModelArgument,
    out: Annotated[str, Option(metavar="PATH", help="Write to this new directory, or new file for gguf and word2vec.")],
    format: Annotated[str, Option(metavar="hf|gguf|stablehlo|word2vec", help="Export in this format.")] = "hf",
    dtype: Annotated[str | None, Option(help="Store float32 or bfloat16 weights (hf), or f16 or q8_0 (gguf).")] = None,
    step: StepOption = None,
    shard_mb: Annotated[float, Option(min=0, help="Split safetensors files at this size in megabytes.")] = 1000,
) -> None:
    """Export a model to another format, and verify the result."""
    with show_progress():
        path = pretrain.export(model, out, format, dtype=dtype, step=step, shard_mb=shard_mb)
    print(path)
