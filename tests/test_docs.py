import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def script(name, *arguments):
    command = [sys.executable, ROOT / "docs" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("tessera_tvm", "frontends", "passes", "schedules", "tests", "docs", "benchmarks")
    paths = [f"{x}/" for folder in folders for x in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    named = re.findall(r"`([\w/]+/|[\w/]+\.(?:py|def))`", prose(ROOT / page))
    missing = [x for x in named if not any(path.endswith(f"/{x.strip('/')}/") for path in paths)]
    assert named and [x for x in missing if "min_max" not in x] == []  # which the reader writes


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "list_api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(), "run python docs/list_api.py"


@pytest.mark.parametrize(
    ("block", "fails"),
    [
        ("python\nassert x == 1", False),
        ("python\nassert x == 2", True),
        ("sh\nexit 3  # exits with 3", False),
        ("sh\nexit 3", True),
        ("rust\nfn main() {}", True),
    ],
)
def test_a_broken_example_is_named_by_its_line(tmp_path, block, fails):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n```{block}\n```\n")
    result = script("run_examples.py", page)
    assert result.returncode == fails
    assert ("page.md:6" in result.stdout + result.stderr) == fails
