"""Check the documentation's generated sections, links, and references to source files and config keys."""

import re
import runpy
from pathlib import Path

import pytest

import pretrain

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
CONFIG_KEY_PATTERN = r"`((?:objective|optimizer|data|mesh|tracking|lora|head|model|tokenizer|checkpoint)\.\w+)[`=]"
# These match CONFIG_KEY_PATTERN, but are file names or attributes.
NON_KEYS = {"model.jaxexport", "model.mlir", "tokenizer.json", "tokenizer.model", "tokenizer.pieces", "checkpoint.json"}
SEARCH_TERMS = (
    "activation checkpointing",
    "beam search",
    "context parallelism",
    "data parallelism",
    "early stopping",
    "flash attention",
    "fsdp",
    "gradient accumulation",
    "gradient checkpointing",
    "gradient clipping",
    "hidden_size",
    "learning-rate schedule",
    "mixed precision",
    "out of memory",
    "sequence packing",
    "tensor parallelism",
    "validation set",
    "warmup",
    "zero-3",
)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def generator():
    """Return the global names of docs/reference.py."""
    return runpy.run_path(str(DOCS / "reference.py"))


def list_anchors(path):
    prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@for_each_page
def test_generated_sections_match_source(page, generator):
    assert generator["regenerate_page"](page.read_text()) == page.read_text(), "Run `make docs`"


def test_every_generated_section_appears_once(generator):
    names = [name for page in PAGES for name in generator["SECTION_PATTERN"].findall(page.read_text())]
    assert sorted(names) == sorted(generator["build_sections"]())


def test_format_docstring_with_google_sections_returns_markdown_lists(generator):
    docstring = "Add.\n\nArgs:\n    x: First\n        term.\n    y: Second.\n\nReturns:\n    The sum."
    expected = "Add.\n\n- `x`: First term.\n- `y`: Second.\n\nReturns: The sum."
    assert generator["format_docstring"](docstring) == expected


@for_each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@for_each_page
def test_cited_source_files_exist(page):
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
        assert (ROOT / name).exists() or (ROOT / "pretrain" / name).exists(), name


@for_each_page
def test_cited_config_keys_exist(page, generator):
    valid_keys = re.findall(r"\| `([\w.]+)` (?=\|)", "\n".join(generator["build_sections"]().values()))
    assert set(re.findall(CONFIG_KEY_PATTERN, page.read_text())) - NON_KEYS <= set(valid_keys)


def test_index_links_every_page():
    index = DOCS / "README.md"
    for page in set(DOCS.rglob("*.md")) - {index}:
        assert f"({page.relative_to(DOCS)})" in index.read_text()


def test_python_api_reference_names_every_export():
    text = (DOCS / "reference" / "python-api.md").read_text()
    assert [name for name in pretrain.__all__ if not re.search(rf"`pretrain\.{name}\b", text)] == []


def test_standard_terms_appear_outside_the_index():
    text = " ".join(word for page in PAGES if page.name != "README.md" for word in page.read_text().lower().split())
    assert [term for term in SEARCH_TERMS if term not in text] == []
