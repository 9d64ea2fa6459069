from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import minidl as md


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def small_net(name="conv"):
    layers = [
        md.MemoryData(data=[np.zeros((2, 1, 8, 9)), [0, 1]], batch_size=2),
        md.Convolution(name=name, n_filter=4, kernel=(3, 5), neuron="relu"),
        md.InnerProduct(name="ip", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
        md.Accuracy(name="accuracy", bottoms=["ip", "label"], phase="test"),
    ]
    return md.Net(layers, "reference")


def test_a_notebook_shows_names_types_and_shapes():
    net = small_net()
    assert {"conv", "Convolution 3×5 ReLU", "4 × 6 × 5", "data: 1 × 8 × 9"} <= set(texts(net._repr_svg_()))
    assert "accuracy" not in texts(net.diagram()._repr_svg_())
    assert "accuracy" in texts(net.diagram("test").svg)


def test_a_name_stays_text(tmp_path):
    diagram = small_net("</text><b>&$\\x{$\0").diagram()
    diagram.save(tmp_path / "net.svg")
    assert "</text><b>&$\\x{$\\x00" in texts((tmp_path / "net.svg").read_text(encoding="utf-8"))
    pytest.importorskip("matplotlib")
    for name, signature in (("net.png", b"\x89PNG"), ("net.pdf", b"%PDF")):
        diagram.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(signature)


@settings(max_examples=40)
@given(st.lists(st.sets(st.integers(0, 99), min_size=1, max_size=3), min_size=1, max_size=14))
def test_with_any_branches_no_box_is_covered_and_each_edge_joins_its_two_layers(picks):
    names, layers, edges = ["data"], [md.Input(shape=(1,))], set()
    for k, picked in enumerate(picks):
        bottoms = sorted({names[each % len(names)] for each in picked})
        names.append(f"layer {'m' * k}")
        layers.append((md.Concat if len(bottoms) > 1 else md.Identity)(name=names[-1], bottoms=bottoms))
        edges |= {(bottom, names[-1]) for bottom in bottoms}
    diagram = md.Net(layers, "reference").diagram()
    boxes = dict(zip((text.text for text in diagram.texts if text.bold), diagram.boxes, strict=True))

    def box_at(x, y, margin):
        inside = (n for n, b in boxes.items() if b.x < x < b.x + b.width and -margin < y - b.y < b.height + margin)
        return next(inside, None)

    for a, b in combinations(boxes.values(), 2):
        assert a.x + a.width < b.x or b.x + b.width < a.x or a.y + a.height < b.y or b.y + b.height < a.y
    assert all(b.x > 0 and b.x + b.width < diagram.width and b.y + b.height < diagram.height for b in boxes.values())
    assert not any(box_at(*np.mean(curve, axis=0), margin=0) for curve in diagram.curves)
    starts, drawn = {curve[3]: curve[0] for curve in diagram.curves}, set()
    for curve in diagram.curves:
        if reader := box_at(curve[3][0], curve[3][1] + 7, margin=0):
            point = curve[0]
            while not box_at(*point, margin=1):
                point = starts[point]
            drawn.add((box_at(*point, margin=1), reader))
    assert drawn == edges
