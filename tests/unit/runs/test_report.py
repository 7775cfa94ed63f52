"""The HTML report and its charts."""

import html.parser
import json
from collections import Counter

import numpy as np
import pytest

import pretrain
from pretrain import UserError
from pretrain.runs.checkpointing.checkpoint import write_manifest
from pretrain.runs.report.charts import MAX_POINTS, PLOT_HEIGHT, PLOT_WIDTH, Series, build_chart
from tests.support.finetuning import finetune_tiny, generate_examples, write_jsonl
from tests.support.processes import run_cli_checked
from tests.support.runs import train_tiny
from tests.support.servers import require_program

MARKUP = "<img src=x> & {{ 7 }}"


class ParsedPage(html.parser.HTMLParser):
    """The counts of a page's tag and attribute names, and the cell texts of all its table rows."""

    def __init__(self, path):
        super().__init__()
        self.name_counts = Counter()
        self.rows = []
        self._is_in_cell = False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.name_counts.update([tag, *dict(attributes)])
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._is_in_cell = False

    def handle_data(self, data):
        if self._is_in_cell:
            self.rows[-1][-1] += data


@pytest.fixture(scope="module")
def runs(store, tmp_path_factory):
    """A resumed pretraining run whose last loss is null, a fine-tuning run, and the latter's validation file."""
    directory = tmp_path_factory.mktemp("runs")
    pretrained = train_tiny("gpt2-tiny", store, directory / MARKUP, {"steps": 2})
    train_tiny("gpt2-tiny", store, pretrained, {"steps": 4})
    records = [
        record | {"label": MARKUP if record["label"] == "wet" else "dry"}
        for record in generate_examples("classification", 60)
    ]
    eval_file = write_jsonl(directory / "a.jsonl", records[:25])
    finetuned = finetune_tiny("classification", "bert-tiny", directory / "tuned", records=records, eval=eval_file)
    with pretrained.metrics_file.open("a") as file:
        file.write(json.dumps(pretrained.metrics()[-1] | {"step": 5, "loss": None}) + "\n")
    return pretrained, finetuned, eval_file


def compute_confusion_rows(run, eval_file):
    records = map(json.loads, eval_file.read_text().splitlines())
    predictions = pretrain.load(run).predict(eval_file)
    counts = Counter(
        (record["label"], prediction["label"]) for record, prediction in zip(records, predictions, strict=True)
    )
    labels = (MARKUP, "dry")
    return [[true_label, *(str(counts[true_label, label]) for label in labels)] for true_label in labels]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "color_scheme"), [(1280, "light"), (390, "dark")])
def test_report_in_offline_browser_renders_within_viewport(runs, tmp_path, width, color_scheme):
    from playwright.sync_api import sync_playwright

    url = pretrain.report(runs[:2], tmp_path / "report.html").as_uri()
    requested_urls = []
    console_messages = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=color_scheme, offline=True)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(url)
        assert (requested_urls, console_messages) == ([url], [])
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for figure in page.locator("figure svg").all():
            frame = figure.bounding_box()
            boxes = [element.bounding_box() for element in figure.locator("text, polyline").all()]
            assert frame["width"] > 300
            assert figure.locator("polyline").count() == 2
            for axis, size in (("x", "width"), ("y", "height")):
                assert all(0 <= box[axis] - frame[axis] <= frame[size] - box[size] for box in boxes)
        assert page.get_by_role("figure").count() == 7
        assert page.locator("img").count() == 0
        rows = [row.locator("th, td").all_inner_texts() for row in page.locator(".confusion tr").all()]
        assert rows[1:] == compute_confusion_rows(*runs[1:])
        seed_cell = page.get_by_role("cell", name="seed", exact=True)
        assert not seed_cell.is_visible()
        page.get_by_text("Full config").click()
        assert seed_cell.is_visible()


def test_report_of_two_runs_compares_them_and_escapes_markup(runs, tmp_path):
    pretrained, finetuned, eval_file = runs
    result = run_cli_checked("report", pretrained.path, finetuned.path, cwd=tmp_path)
    assert result.stdout == f"{tmp_path / 'report.html'}\n"
    page = ParsedPage(tmp_path / "report.html")
    assert [page.name_counts[name] for name in ("svg", "polyline", "stroke-dasharray")] == [7, 14, 7]
    assert not page.name_counts.keys() & {"img", "script", "link", "src", "href"}
    assert page.rows[1][:3] == [f"■\xa0{MARKUP}", "causal", "5"]
    assert page.rows[1][5] == "2"
    assert page.rows.count(["model.causal", "True", "False"]) == 2
    assert page.rows.count(["seed", "0", "0"]) == 1
    header_index = page.rows.index(["", MARKUP, "dry"])
    assert page.rows[header_index + 1 : header_index + 3] == compute_confusion_rows(finetuned, eval_file)

    pretrain.report(pretrained, tmp_path / "report.html")
    with pytest.raises(UserError, match="exists and is not a report"):
        pretrain.report(pretrained, eval_file)
    with pytest.raises(UserError, match="not a run directory"):
        pretrain.report(tmp_path, tmp_path / "report.html")


@pytest.mark.parametrize(("sign", "expected_step"), [(-1, 1), (1, 2), (None, 3)], ids=["min", "max", "no checkpoints"])
def test_report_of_finetuned_run_shows_best_checkpoint_without_importing_jax(tmp_path, sign, expected_step):
    run = pretrain.Run(tmp_path)
    run.write_metadata("id", {}, {"origin": None, "tuning": {"head": "custom"}, "goal": "error"}, 0)
    error_by_step = {1: 0.1, 2: 0.9, 3: 0.5}
    write_jsonl(run.metrics_file, [{"step": step, "eval_error": error} for step, error in error_by_step.items()])
    if sign:
        for step, error in error_by_step.items():
            directory = run.checkpoint_directory / f"step-{step:08d}"
            directory.mkdir(parents=True)
            write_manifest(directory, {"run": "id", "step": step, "merit": sign * error})
    result = run_cli_checked("report", tmp_path, program=("-X", "importtime", "-m", "pretrain"), cwd=tmp_path)
    assert "jaxlib" not in result.stderr
    metrics_cell = ParsedPage(tmp_path / "report.html").rows[1][6]
    assert " ".join(metrics_cell.split()) == f"error {error_by_step[expected_step]}, at step {expected_step}"


@pytest.mark.parametrize("values", [[0], [3, 3], [1e-9, 1e9], [-2, 5], np.where(np.arange(99_999) == 777, 50, 1)])
def test_build_chart_fits_any_series_and_preserves_spikes(values):
    points = np.array([*enumerate(values), (9, np.nan)], float)
    [series] = build_chart("", "", [Series(0, points, "line")], allow_log_scale=True).series
    assert len(series.points) <= MAX_POINTS
    assert ((series.points >= 0) & (series.points <= (PLOT_WIDTH, PLOT_HEIGHT))).all()
    assert len(set(series.points[:, 1])) == len(set(values))
