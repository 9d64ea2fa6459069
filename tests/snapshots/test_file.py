import json
import random
import sys
from dataclasses import dataclass, field

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.snapshots import file
from tests.solver.nets import assert_same_bits, classifier, signals, solver


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    training(folder).solve(max_iter=4)
    return folder / "iter_000004.h5"


@pytest.fixture
def path(original, tmp_path):
    (tmp_path / original.name).write_bytes(original.read_bytes())
    return tmp_path / original.name


def training(folder):
    net = classifier(extra=[md.Rescale(name="scale", scale=np.ones((4, 1)))], neuron=md.neurons.LeakyReLU(0.1))
    return solver(net, snapshots=folder, validate_every=2, callbacks=[md.KeepBest("loss", patience=50)])


def load(path):
    return md.load(path, backend="reference")


def test_the_file_is_plain_hdf5_with_no_path_and_no_row(path):
    with h5py.File(path) as opened:
        assert opened.attrs["format_version"] == 2
        assert np.array_equal(opened["parameters/conv1/weight"], load(path).parameters["conv1/weight"])
        assert json.loads(opened["header"][...].tobytes())["solver"]["iteration"] == 4
    content = path.read_bytes()
    assert b"original" not in content
    assert not any(row.astype(kind).tobytes() in content for row in signals()[0] for kind in ("f4", "f8"))


@pytest.mark.parametrize("name", ["a/b", ".", "..", "/", "%", "%2F", "é\n", "x\0y", "\udc80", "header"])
def test_any_name_of_a_layer_survives(tmp_path, name):
    arrays = {f"parameters/{name}/weight": np.arange(3.0), f"parameters/{name}/weight/bias": np.ones(())}
    file.write(tmp_path / "f.h5", file.Contents({"name": name}, arrays))
    contents = file.read(tmp_path / "f.h5")
    assert contents.header == {"name": name}
    assert_same_bits(dict(sorted(contents.arrays.items())), arrays)


def test_a_newer_format_says_to_upgrade_and_is_not_passed_over(path):
    with h5py.File(path, "r+") as opened:
        opened.attrs["format_version"] = 3
    with pytest.raises(md.SnapshotError, match="upgrade minidl"):
        load(path.parent)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("external link", "reads no other file"),
        ("soft link", "reads no other file"),
        ("virtual", "reads no other file"),
        ("external storage", "reads no other file"),
        ("absurd size", "claims 8,000,000,000,000 bytes"),
        ("compressed", "plain, uncompressed"),
        ("text", "array of numbers"),
        ("cycle", "linked twice"),
    ],
)
def test_only_plain_arrays_within_the_file_are_read(path, original, kind, message):
    name = "parameters/ip1/bias"
    with h5py.File(path, "r+") as opened:
        values = opened[name][...]
        del opened[name]
        if kind == "virtual":
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(original, name, values.shape)
            opened.create_virtual_dataset(name, layout)
        elif kind == "external storage":
            opened.create_dataset(name, data=values, external=[(path.with_suffix(".raw"), 0, values.nbytes)])
        elif kind == "absurd size":
            opened.create_dataset(name, (10**6, 10**6), "f8")
        elif kind == "compressed":
            opened.create_dataset(name, data=values, compression="gzip")
        else:
            opened[name] = {
                "external link": h5py.ExternalLink(original, name),
                "soft link": h5py.SoftLink("/parameters/norm/bias"),
                "text": "0 0",
                "cycle": opened["parameters"],
            }[kind]
    with pytest.raises(md.SnapshotError, match=message):
        load(path)


@pytest.mark.parametrize("depth", [100, 100_000])
def test_a_description_nested_too_deeply(path, depth):
    header = np.frombuffer(b'{"net": %s}' % (b"[" * depth + b"]" * depth), np.uint8)
    with h5py.File(path, "w") as opened:
        opened.attrs.update(format=np.bytes_("minidl"), format_version=1)
        opened["header"], opened.attrs["digest"] = header, np.bytes_(file.digest({"header": header}))
    with pytest.raises(md.SnapshotError, match="nested more than 64 deep"):
        load(path)


def test_files_of_other_kinds(tmp_path):
    (tmp_path / "text.h5").write_text("weights")
    h5py.File(tmp_path / "data.h5", "w").close()
    for name, message in [
        ("text.h5", "not a minidl"),
        ("data.h5", "other HDF5 file"),
        ("none.h5", "no file"),
        ("", "no best"),
    ]:
        with pytest.raises(md.SnapshotError, match=message):
            load(tmp_path / name)


def test_a_class_is_found_among_those_defined_and_never_imported(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Polynomial(md.Layer):
        terms: dict = field(default_factory=dict)
        limit: float = np.inf

        def forward(self, scope, x):
            return md.ops.minimum(sum(x**power * factor for power, factor in self.terms.items()), self.limit)

    layers = [md.Input(name="x", shape=(2,)), Polynomial(name="own", terms={1: np.array([1.0, 2.0]), 2: 3})]
    md.Net(layers, backend="reference").save(path := tmp_path / "own.h5")
    assert load(path).predict(np.array([[1.0, 2.0]])).tolist() == [[4, 16]]

    contents = file.read(path)
    for name, module in [("Unknown", "this"), ("Popen", "subprocess"), ("Solver", "minidl")]:
        contents.header["net"]["layers"][1].update({"class": name, "module": module})
        file.write(path, contents)
        with pytest.raises(md.SnapshotError, match=name):
            load(path)
    assert "this" not in sys.modules


def test_a_function_as_an_argument_is_not_saved_but_the_weights_are(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Apply(md.Layer):
        function: object

        def forward(self, scope, x):
            return self.function(x)

    net = classifier(extra=[Apply(name="own", function=abs)])
    net.save(tmp_path / "own.h5")
    with pytest.raises(md.SnapshotError, match="load_weights"):
        load(tmp_path / "own.h5")
    (other := classifier(seed=1)).load_weights(tmp_path / "own.h5")
    assert_same_bits(other, net)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_random_damage_is_refused_or_harmless(path, count):
    whole, expected, draw, refused = path.read_bytes(), file.read(path).stored(), random.Random(count), 0
    for _ in range(count):
        content, at = bytearray(whole), draw.randrange(len(whole))
        content[at : at + draw.choice([1, 1, 8, 500, len(whole)])] = draw.randbytes(draw.choice([1, 1, 8]))
        path.write_bytes(content)
        try:
            assert file.digest(file.read(path).stored()) == file.digest(expected)
        except md.SnapshotError:
            refused += 1
    assert refused > count / 2


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_descriptions_with_a_right_digest_raise_only_minidls_errors(path, original, count):
    odd = [None, True, -1, 0, 3, 10**30, 0.5, "", "loss", [], [0], [[2]], {}, {"array": "x"}, {"float": "nan"}]
    draw, whole, refused = random.Random(count), file.read(original), 0
    for _ in range(count):
        header, arrays = json.loads(json.dumps(whole.header)), dict(whole.arrays)
        node, key = draw.choice(list(places(header)) if draw.random() < 0.75 else [(arrays, name) for name in arrays])
        if draw.random() < 0.2:
            del node[key]
        else:
            node[key] = draw.choice([np.ones(()), np.ones(0), np.ones((3, 2), int)] if node is arrays else odd)
        for each in path.parent.glob("*.h5"):
            each.unlink()
        file.write(path, file.Contents(header, arrays))
        for attempt in (lambda: load(path), lambda: training(path.parent).solve(max_iter=6)):
            try:
                attempt()
            except md.MinidlError:
                refused += 1
    assert refused > count / 4
