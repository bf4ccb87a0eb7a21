"""The docs' code samples run, each in the environment of its framework, and their links lead somewhere."""

import re

import pytest

from safeops._core import catalog
from safeops._core.policy import patches
from tests.process import ROOT, output_of, run_script

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("patches/*.md")])


def blocks(language):
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
        yield from (pytest.param(block, id=f"{page.stem}-{number}") for number, block in enumerate(found, 1))


def framework_of(code):
    return next((name for name in catalog.FRAMEWORKS if re.search(rf"\b(import|from) {name}\b", code)), "torch")


def pytest_generate_tests(metafunc):
    if "code" in metafunc.fixturenames:
        framework = metafunc.config.getoption("framework")
        metafunc.parametrize("code", [block for block in blocks("python") if framework_of(*block.values) == framework])


@pytest.mark.current
@pytest.mark.portable  # Python words every error, on either path
def test_a_sample_runs_or_ends_in_the_error_that_its_last_line_shows(tmp_path, code):
    process = run_script(tmp_path, code)
    shown = re.search(r"^# (\w+Error: .*)\n\Z", code, re.MULTILINE)
    if shown:
        assert process.returncode == 1
        assert shown[1] in process.stderr
    else:
        output_of(process)


@pytest.mark.parametrize("text", list(blocks("toml")))
def test_a_sample_patch_file_loads(tmp_path, text):
    (tmp_path / "sample.toml").write_text(text)
    assert patches.read(tmp_path / "sample.toml").ops


def test_links_between_pages_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_lead_to_headings():
    def sections(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pattern = re.compile(r"\]\(([^)#:]*)#([^)]+)\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text("utf-8"))]
    assert links
    assert [link for link in links if link[2] not in sections(link[0].parent / (link[1] or link[0].name))] == []
