"""Import and export of language models against `transformers`, on small random models with non-default configs."""

import json
import os
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import pretrain
from pretrain import UserError
from pretrain.config.run import load_config
from pretrain.inference.loading import open_model
from pretrain.models.types import ModelInputs
from pretrain.sharding.mesh import create_mesh
from pretrain.tasks.objectives.registry import create_objective
from tests.support.corpus import generate_document
from tests.support.huggingface import (
    EDGE_CASE_TEXT,
    HF_MODELS,
    TOKEN_IDS,
    TOKENIZER_KEYS,
    assert_logits_close,
    compute_hf_logits,
    generate_hf_tokens,
    get_transformers_4_environment,
    load_hf_language_model,
    randomize_params,
    torch,
)
from tests.support.processes import run_cli_checked
from tests.support.runs import get_metric_values, read_directory, train_tiny

pytestmark = pytest.mark.torch


def save_random_model(name, directory, tokenizer):
    class_name, hf_config = HF_MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    hf_model = model_class(model_class.config_class(**TOKENIZER_KEYS | hf_config)).eval()
    randomize_params(hf_model)
    hf_model.save_pretrained(directory, max_shard_size="40KB")
    tokenizer.save(directory)
    return hf_model


@pytest.mark.parametrize("name", HF_MODELS)
def test_logits_after_import_and_export_match_transformers(name, tokenizer, tmp_path):
    original = save_random_model(name, tmp_path / "original", tokenizer)
    expected = compute_hf_logits(original, TOKEN_IDS)
    assert_logits_close(pretrain.load(tmp_path / "original").logits(TOKEN_IDS), expected)
    exported = load_hf_language_model(pretrain.export(tmp_path / "original", tmp_path / "export", shard_mb=0.03))
    assert type(exported) is type(original)
    assert len(list((tmp_path / "export").glob("model-*.safetensors"))) > 2
    assert_logits_close(compute_hf_logits(exported, TOKEN_IDS), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_greedy_generation_and_perplexity_match_transformers(name, tokenizer, tmp_path):
    hf_model = save_random_model(name, tmp_path / "model", tokenizer)
    model = pretrain.load(tmp_path / "model")
    prompts = ["River", generate_document(1, 1)]
    expected = [tokenizer.decode(generate_hf_tokens(hf_model, model.encode(prompt), 20)) for prompt in prompts]
    assert model.generate(prompts, temperature=0, max_tokens=20) == expected
    assert "".join(model.stream(prompts[0], temperature=0, max_tokens=20)) == expected[0]

    (tmp_path / "a.txt").write_text("\n".join(prompts))
    rows = [torch.tensor([model.encode(prompt)]) for prompt in prompts]
    loss_sum = sum(hf_model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    token_count = sum(row.shape[1] - 1 for row in rows)
    assert model.evaluate(tmp_path / "a.txt", ["data.document=line"]) == pytest.approx(
        {
            "loss": loss_sum / token_count,
            "perplexity": np.exp(loss_sum / token_count),
            "bits_per_byte": loss_sum / np.log(2) / len("".join(prompts).encode()),
            "tokens": token_count,
            "examples": 2,
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_attention_maps_match_transformers(name, tokenizer, tmp_path):
    hf_model = save_random_model(name, tmp_path, tokenizer)
    model = pretrain.load(tmp_path)
    hf_model.set_attn_implementation("eager")
    expected = hf_model(torch.tensor([model.encode(EDGE_CASE_TEXT)]), output_attentions=True).attentions
    np.testing.assert_allclose(model.attention(EDGE_CASE_TEXT), torch.cat(expected).detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "modernbert", "roberta"])
def test_import_with_a_mesh_loads_params_into_their_shards(name, tokenizer, tmp_path):
    save_random_model(name, tmp_path, tokenizer)
    source = open_model(tmp_path)
    unsharded = source.load()
    for param_name, array in source.load(mesh=create_mesh((2, 2, 2))).items():
        assert len(unsharded[param_name].devices()) == 1
        assert array.ndim < 2 or array.addressable_shards[0].data.size < array.size
        np.testing.assert_array_equal(array, unsharded[param_name])


@pytest.mark.parametrize(
    ("preset", "class_prefix", "overrides"),
    [
        ("bert-tiny", "Bert", {}),
        ("gpt2-tiny", "GPT2", {}),
        ("llama-tiny", "Llama", {}),
        ("decoder-tiny", "Qwen3", {"model.window": 6, "model.global_every": 2, "model.layers": 2}),
        ("encoder-tiny", "ModernBert", {"model.layers": 2}),
    ],
)
def test_export_of_a_sharded_run_gives_the_same_ids_and_logits(preset, class_prefix, overrides, store, tmp_path):
    run_overrides = {"mesh.tensor": 2, "model.max_positions": 128, "optimizer.learning_rate": 0.03}
    run_overrides |= {"steps": 4, "eval_every": 4}
    run = train_tiny(preset, store, tmp_path / "run", overrides | run_overrides, device_count=4)
    run_files = read_directory(run)
    directory = pretrain.export(run, tmp_path / "hf", step=2)
    model = pretrain.load(run, step=2)
    hf_model = load_hf_language_model(directory)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert type(hf_model).__name__.startswith(class_prefix)
    assert read_directory(run) == run_files
    token_ids = model.encode(EDGE_CASE_TEXT)
    tokenizer_options = {} if model.config.causal else {"split_special_tokens": True}
    assert hf_tokenizer(EDGE_CASE_TEXT, **tokenizer_options).input_ids == token_ids
    assert hf_tokenizer.decode(token_ids, skip_special_tokens=True) == EDGE_CASE_TEXT
    assert_logits_close(model.logits(EDGE_CASE_TEXT), compute_hf_logits(hf_model, token_ids))
    assert "| Steps | 2, each of 8 rows x 32 tokens |" in (directory / "README.md").read_text()
    if preset != "bert-tiny":
        return

    candidates = transformers.pipeline("fill-mask", str(directory))("River [MASK] stone.", top_k=20)
    best = next(candidate for candidate in candidates if not model.tokenizer.is_special[candidate["token"]])
    assert model.generate("River [MASK] stone.") == f"River {best['token_str'].strip(' ')} stone."
    pair = hf_tokenizer("River.", " Stone.", return_tensors="np")
    expected_types = [0] * len(model.encode("River.")) + [1] * (len(model.encode(" Stone.")) - 1)
    assert pair.token_type_ids[0].tolist() == expected_types
    hidden = model.module.backbone(ModelInputs.from_tokens(pair.input_ids)._replace(types=pair.token_type_ids)).hidden
    expected = hf_model(**{key: torch.tensor(value) for key, value in pair.items()}).seq_relationship_logits
    assert_logits_close(model.module.compute_next_sentence_logits(hidden[:, :1])[0], expected.detach().numpy())


def test_export_in_bfloat16_equals_the_rounded_model(tokenizer, tmp_path):
    hf_model = save_random_model("llama", tmp_path / "original", tokenizer)
    directory = pretrain.export(tmp_path / "original", tmp_path / "export", dtype="bf16")
    assert transformers.AutoModelForCausalLM.from_pretrained(directory).dtype == torch.bfloat16
    for param in hf_model.parameters():
        param.data = param.data.bfloat16().float()
    assert_logits_close(pretrain.load(directory).logits(TOKEN_IDS), compute_hf_logits(hf_model, TOKEN_IDS))


def unpack_batch(batch):
    """Return the inputs, token labels and pair labels of a packed batch, as one padded row per document or pair."""
    labels = batch["targets"]
    if "pair_labels" in batch:
        labels = np.full_like(batch["tokens"], -1)
        np.put_along_axis(labels, batch["target_positions"], batch["targets"], 1)
    # The labels are shifted by one, so that padding with 0 becomes the ignored label, -1.
    arrays = {"input_ids": batch["tokens"], "attention_mask": np.ones_like(batch["segments"]), "labels": labels + 1}
    if "types" in batch:
        arrays["token_type_ids"] = batch["types"]
    segments = [
        (row, np.flatnonzero(segment_ids == segment_id))
        for row, segment_ids in enumerate(batch["segments"])
        for segment_id in range(1, segment_ids.max() + 1)
    ]
    tensors = {
        name: torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(array[row, positions]).long() for row, positions in segments], batch_first=True
        )
        for name, array in arrays.items()
    }
    labels_by_start = {
        (row, batch["pair_starts"][row, slot]): batch["pair_labels"][row, slot]
        for row, slot in np.argwhere(batch.get("pair_labels", np.zeros((0, 0))) >= 0)
    }
    pair_labels = torch.tensor([labels_by_start.get((row, positions[0]), -1) for row, positions in segments]).long()
    token_labels = tensors.pop("labels") - 1
    return tensors, token_labels, pair_labels


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_pretraining_for_twenty_steps_matches_pytorch(name, store, tmp_path):
    hf_model = save_random_model(name, tmp_path / "start", store.tokenizer)
    overrides = {"steps": 20, "model.dropout": 0, "model.layers": 3, "model.width": 24, "accumulation": 2}
    overrides |= {
        "optimizer.warmup": 4,
        "optimizer.schedule": "linear",
        "optimizer.weight_decay": 0.2,
        "checkpoint.every": 20,
    }
    run = train_tiny(f"{name}-tiny", store, tmp_path / "run", overrides, start_from=tmp_path / "start")

    config, _ = load_config(run.path / "config.yaml")
    dataset = create_objective(config.objective, store.tokenizer, 32).create_dataset(store.get_shards("train"), 0)
    param_groups = [
        {"params": [param for param in hf_model.parameters() if param.ndim == ndim], "weight_decay": weight_decay}
        for ndim, weight_decay in [(1, 0), (2, 0.2)]
    ]
    betas = (config.optimizer.beta1, config.optimizer.beta2)
    optimizer = torch.optim.AdamW(param_groups, config.optimizer.learning_rate, betas, config.optimizer.eps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, (20 - step) / 16, 1))
    cross_entropy = torch.nn.CrossEntropyLoss(ignore_index=-1)
    losses = []
    for step in range(20):
        inputs, labels, pair_labels = unpack_batch(dataset.build_rows(8 * step + np.arange(8)))
        output = hf_model(**inputs)
        loss = cross_entropy(output[0].flatten(0, 1), labels.flatten())
        if name == "bert":
            loss = loss + cross_entropy(output.seq_relationship_logits, pair_labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(hf_model.parameters(), config.optimizer.clip)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    assert get_metric_values(run, "loss") == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.3
    assert_logits_close(pretrain.load(run).logits(TOKEN_IDS), compute_hf_logits(hf_model, TOKEN_IDS), 1e-3)


def test_continued_pretraining_keeps_the_architecture_and_unused_embedding_rows(store, corpus, tmp_path):
    save_random_model("qwen3", tmp_path / "start", store.tokenizer)
    overrides = {"model.layers": 3, "model.width": 24}
    for steps in (2, 4):
        run = train_tiny(
            "gpt2-tiny", corpus, tmp_path / "run", overrides | {"steps": steps}, start_from=tmp_path / "start"
        )
    hf_model = load_hf_language_model(pretrain.export(run, tmp_path / "hf"))
    assert (type(hf_model).__name__, hf_model.config.vocab_size) == ("Qwen3ForCausalLM", 420)
    with pytest.raises(UserError, match="--from does not give the parameters"):
        train_tiny("gpt2-tiny", corpus, tmp_path / "run", overrides, start_from=tmp_path / "hf")


def create_config_edit(**changes):
    def edit_config(directory):
        path = directory / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit_config


def create_tensor_edit(transform):
    def edit_tensors(directory):
        tensors = {name: array for path in directory.glob("*.safetensors") for name, array in load_file(path).items()}
        save_file(transform(tensors), directory / "model.safetensors")

    return edit_tensors


# Expected error message -> a function that makes a model directory invalid.
FAULTS = {
    "truncated or corrupt": lambda directory: os.truncate(min(directory.glob("*.safetensors")), 2000),
    "safetensors is missing": lambda directory: max(directory.glob("*.safetensors")).unlink(),
    "Pickled weights are never loaded": lambda directory: (directory / "model.safetensors.index.json").unlink(),
    "Cannot read.*config.json": lambda directory: os.truncate(directory / "config.json", 20),
    "is missing 1 tensor.*model.norm.weight": create_tensor_edit(
        lambda tensors: {name: array for name, array in tensors.items() if name != "model.norm.weight"}
    ),
    "does not imply, such as extra": create_tensor_edit(lambda tensors: tensors | {"extra": np.ones(1)}),
    "lm_head.weight differs": create_tensor_edit(
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}
    ),
    "Quantized": create_tensor_edit(lambda tensors: tensors | {"model.norm.weight": np.ones(24, np.int8)}),
    "is missing 1 tensor.*lm_head.weight": create_config_edit(tie_word_embeddings=False),
    "architecture 'mamba' is not supported": create_config_edit(model_type="mamba"),
    "rope_type=yarn": create_config_edit(rope_parameters={"rope_type": "yarn", "factor": 2}),
    "rope_type=llama3": create_config_edit(rope_scaling={"rope_type": "llama3"}),
    "hidden_act=mish": create_config_edit(hidden_act="mish"),
    "mlp_bias must be equal": create_config_edit(mlp_bias=True),
    "auto_map": create_config_edit(auto_map={"AutoModel": "custom.Model"}),
    "has shape": create_config_edit(intermediate_size=48),
}


@pytest.mark.parametrize("message", FAULTS)
def test_import_of_an_invalid_model_names_the_fault_and_writes_nothing(message, tokenizer, tmp_path):
    save_random_model("llama", tmp_path / "model", tokenizer)
    FAULTS[message](tmp_path / "model")
    with pytest.raises(UserError, match=message):
        pretrain.export(tmp_path / "model", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.slow
def test_export_in_transformers_4_gives_the_same_ids_and_logits(tokenizer, tmp_path):
    environment = get_transformers_4_environment()
    expected = {}
    for name in HF_MODELS:
        expected[name] = compute_hf_logits(save_random_model(name, tmp_path / "original", tokenizer), TOKEN_IDS)
        pretrain.export(tmp_path / "original", tmp_path / name)
        shutil.rmtree(tmp_path / "original")
    script = f"""if True:
        import json, torch, transformers as hf
        assert hf.__version__ < "5"
        for name, (class_name, _) in {HF_MODELS}.items():
            model, loading_info = getattr(hf, class_name).from_pretrained(name, output_loading_info=True)
            ids = hf.AutoTokenizer.from_pretrained(name)({EDGE_CASE_TEXT!r}, split_special_tokens=True).input_ids
            print(json.dumps([loading_info["missing_keys"], ids, model(torch.tensor([{TOKEN_IDS}]))[0][0].tolist()]))
    """
    result = run_cli_checked(program=("-c", script), cwd=tmp_path, env=environment)
    for name, line in zip(HF_MODELS, result.stdout.splitlines(), strict=True):
        missing_keys, token_ids, logits = json.loads(line)
        expected_ids = open_model(tmp_path / name).add_special_tokens(tokenizer.encode(EDGE_CASE_TEXT))
        assert (name, missing_keys, token_ids) == (name, [], expected_ids)
        assert_logits_close(np.array(logits), expected[name])
