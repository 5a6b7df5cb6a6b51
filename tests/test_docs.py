"""The docs' Python examples run, on two ranks and a tiny model, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

from tests import ranks
from tests.integrations.hf.models import build
from tests.integrations.trl import jobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run(blocks, folder):
    names, before = {}, os.getcwd()
    os.chdir(folder)
    try:
        with jobs.clean_state():
            for block in blocks:
                exec(block.replace(MODEL, str(folder)), names)
    finally:
        os.chdir(before)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_turn(page, tmp_path):
    build(device="cpu", vocab_size=256).save_pretrained(tmp_path)
    jobs.tokenizer().save_pretrained(tmp_path)
    ranks.run(2, run, examples(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], anchor
