import runpy
from pathlib import Path

import minidl as md

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_is_current_and_has_every_method():
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(DOCS / "make_reference.py"))["page"](), "run: python docs/make_reference.py"
    methods = [f"net.{name}" for name in vars(md.Net) if name[0] != "_"]
    assert [
        name for name in [*methods, "solver.solve", "metric.tally", "metric.result"] if f"### {name}\n" not in page
    ] == []
