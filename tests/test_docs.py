"""Check that the manual's examples run, that it covers every setting, and that its references exist."""

import ast
import re
import tomllib
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

import paperdesk
from paperdesk import config
from paperdesk.config.base import StrictModel
from paperdesk.config.loading import load_config
from paperdesk.ledger.export import EXPORT_QUERIES
from paperdesk.market.alerts import CONDITION_KINDS
from paperdesk.market.orders import ORDER_REASONS
from paperdesk.portfolio.loading import BUILT_IN_STRATEGIES
from tests.helpers import generate_bars, write_instrument

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
MANUAL_TEXT = "".join(page.read_text() for page in DOCS_DIRECTORY.glob("*.md"))
PAGES = [*sorted(DOCS_DIRECTORY.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("*.md"))]
SETTINGS_CLASSES = [
    member
    for module in iter_modules(config.__path__, "paperdesk.config.")
    for member in vars(import_module(module.name)).values()
    if isinstance(member, type) and issubclass(member, StrictModel) and member.__module__ == module.name
]
SOURCE_PATH_PATTERN = re.compile(r"(?<![\w/.-])(?:paperdesk|tests|benchmarks|deploy|scripts|\.ci)/[\w./-]*")
# The manual tells the user to create these, or names the command that does.
GENERATED_PATHS = {"benchmarks/.peers", "deploy/.env", "deploy/desk/paperdesk.toml"}


def read_examples(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)


def is_link_valid(page, link):
    file_name, _, anchor = link.partition("#")
    target = page.parent / file_name if file_name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_function_names(path):
    """Return the names of the functions in the module at `path`, with methods as `Class.method`."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names.append(node.name)
        elif isinstance(node, ast.ClassDef):
            names += [
                f"{node.name}.{child.name}" for child in node.body if isinstance(child, ast.FunctionDef)
            ]
    return names


def test_strategy_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_instrument(tmp_path, "SPY", generate_bars(0, "2015-01-01", "2020-12-31"))
    (config_text,) = read_examples("configuration.md", "toml")
    dips_source, breakout_source, script_source = read_examples("strategies.md", "python")
    Path("paperdesk.toml").write_text(config_text)
    exec(script_source, namespace := {})
    assert list(namespace["curves"]) == ["main"]

    Path("dips.py").write_text(dips_source)
    Path("breakout.py").write_text(breakout_source)
    books_text = (
        '[books.dips]\nstrategy = "dips.py:Dips"\n[books.breakout]\nstrategy = "breakout.py:Breakout"\n'
    )
    Path("paperdesk.toml").write_text(config_text + books_text)
    fills = paperdesk.replay("paperdesk.toml").fills
    assert set(fills.book) == {"main", "dips", "breakout"}
    assert "trail" in set(fills.reason[fills.book == "breakout"])


@pytest.mark.parametrize("settings_class", [*SETTINGS_CLASSES, *BUILT_IN_STRATEGIES.values()])
def test_every_setting_documented(settings_class):
    assert [key for key in settings_class.model_fields if not re.search(rf"[`\[.]{key}\b", MANUAL_TEXT)] == []


def test_every_strategy_and_export_documented():
    assert [name for name in (*BUILT_IN_STRATEGIES, *EXPORT_QUERIES) if f"`{name}`" not in MANUAL_TEXT] == []


def test_every_order_reason_documented():
    text = (DOCS_DIRECTORY / "trading.md").read_text()
    assert [reason for reason in ORDER_REASONS if reason and f"| `{reason}` |" not in text] == []


def test_every_alert_condition_documented():
    text = (DOCS_DIRECTORY / "ledger.md").read_text()
    assert sorted(kind for kind in CONDITION_KINDS if f"`{kind}`" not in text) == []


def test_futures_examples_load():
    examples = tomllib.loads("".join(read_examples("futures.md", "toml")))
    settings = load_config(examples | {"books": {"b": {"strategy": "equal-weight"}}}).settings
    assert set(settings.roots) == {"CL", "RB", "ES", "ZW", "HG"}
    assert settings.get_products()["CRACK"].quote_factors == [42, -1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if not is_link_valid(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    text = page.read_text()
    paths = {path.rstrip(".") for path in SOURCE_PATH_PATTERN.findall(text)} - GENERATED_PATHS
    paths |= {f"benchmarks/{module}.py" for module in re.findall(r"-m benchmarks\.(\w+)", text)}
    assert sorted(path for path in paths if not (REPOSITORY_ROOT / path).exists()) == []


def test_functions_in_architecture_trace_exist():
    text = (DOCS_DIRECTORY / "architecture.md").read_text()
    steps = re.findall(r"^\| `(paperdesk/\S+\.py)` \| (.*?) \|", text, re.MULTILINE)
    assert steps
    for path, functions in steps:
        documented_names = set(re.findall(r"`(.*?)`", functions))
        assert documented_names <= set(list_function_names(REPOSITORY_ROOT / path)), path


def test_readme_links_every_page():
    text = (REPOSITORY_ROOT / "README.md").read_text()
    assert [page.name for page in DOCS_DIRECTORY.glob("*.md") if f"(docs/{page.name})" not in text] == []
