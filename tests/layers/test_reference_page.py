import re
import runpy
from operator import attrgetter
from pathlib import Path

import minidl as md
from minidl.other_names import CAFFE, MOCHA

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_is_current_and_has_every_layer():
    page = (DOCS / "layers.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(DOCS / "make_layers.py")["page"](), "run: python docs/make_layers.py"
    others = {"Layer", "Loss", "Metric", "Neuron", "Scope", "initializers", "neurons"}
    assert {name for name in md.layers.__all__ if f"### {name}\n" not in page} == others


def test_each_name_that_is_offered_exists():
    assert len(MOCHA) == 34
    for ours in [*MOCHA.values(), *CAFFE.values()]:
        assert callable(attrgetter(ours.partition("(")[0])(md))


def test_every_type_in_caffes_own_nets_has_a_name(public_data):
    text = "".join(path.read_text() for path in (public_data / "caffe" / "nets").iterdir())
    types = set(re.findall(r'type: "([A-Z]\w+)"', text))
    assert len(types) > 10 and types <= CAFFE.keys()
