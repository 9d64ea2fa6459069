import json
import random
import sys
from contextlib import suppress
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


def test_files_of_other_kinds_are_named_and_not_called_damaged(tmp_path):
    (tmp_path / "text.h5").write_text("weights")
    (tmp_path / "empty.h5").touch()
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    h5py.File(tmp_path / "data.h5", "w").close()
    np.savez(tmp_path / "weights.npz", w=np.ones(3))
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    (tmp_path / "weights.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    for name, message in [
        ("text.h5", "not an HDF5 file"),
        ("empty.h5", "it is empty"),
        ("data.h5", "other HDF5 file"),
        ("rows.csv", "CSV.*minidl pack"),
        ("weights.npz", r"\.npz.*load_weights"),
        ("weights.safetensors", "a safetensors file"),
        ("none.h5", "no file"),
        ("", "no best"),
    ]:
        for use in (load, classifier().load_weights)[: 1 if "weights" in name else 2]:
            with pytest.raises(md.SnapshotError, match=message) as caught:
                use(tmp_path / name)
            assert "damaged" not in f"{caught.type.__name__} {caught.value}".replace(str(tmp_path), "").lower()


def test_arrays_in_place_of_a_path_get_a_short_message():
    arrays = {f"w{number}": np.ones(999) for number in range(100)}
    for given, message in [(arrays, "does not fit"), (list(arrays.values()), "path")]:
        with pytest.raises(md.MinidlError, match=message) as caught:
            classifier().load_weights(given)
        assert len(str(caught.value)) < 800


def test_nan_in_a_file_is_not_loaded(tmp_path):
    classifier(seed=1).save(path := tmp_path / "model.h5")
    contents, net = file.read(path), classifier()
    file.write(path, file.Contents(contents.header, {**contents.arrays, "parameters/ip1/bias": np.array([0, np.nan])}))
    for use in (load, net.load_weights):
        with pytest.raises(md.SnapshotError, match="'ip1/bias' holds NaN"):
            use(path)
    assert_same_bits(net, classifier())
    net.load_weights(path, skip=["ip1"])
    assert np.array_equal(net.parameters["conv1/weight"], contents.arrays["parameters/conv1/weight"])


def test_save_replaces_only_a_model_unless_forced(path, tmp_path):
    net = classifier()
    with h5py.File(tmp_path / "data.h5", "w") as opened:
        opened["data"] = np.ones(3)
    (tmp_path / "notes.h5").write_text("mine")
    for taken in (tmp_path / "data.h5", tmp_path / "notes.h5", path):
        before = taken.read_bytes()
        with pytest.raises(md.SnapshotError, match="force=True"):
            net.save(taken)
        assert taken.read_bytes() == before
        classifier(seed=1).save(taken, force=True)
        net.save(taken)
        assert_same_bits(load(taken), net)
    (tmp_path / "empty").touch()
    net.save(tmp_path / "empty")


@pytest.mark.parametrize("name", ["rows.h5", "best.h5", "iter_000004.h5"])
def test_no_writer_replaces_a_file_that_the_net_reads(tmp_path, name):
    with h5py.File(source := tmp_path / name, "w") as opened:
        opened["data"], opened["label"] = signals()
    before = source.read_bytes()
    (listing := tmp_path / "list.txt").write_text(name)
    net = md.Net([md.HDF5Data(source=listing, batch_size=6), *classifier().layers[1:]], "reference")
    (tmp_path / "link").symlink_to(source)
    for path in (source, tmp_path / "link", listing):
        with pytest.raises(md.SnapshotError, match="data is read from that file"):
            net.save(path, force=True)
    with suppress(md.SnapshotError):
        solver(net, snapshots=tmp_path, validate_every=2, callbacks=[md.KeepBest("loss")]).solve(max_iter=4)
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        (lambda x: x * 0.3, lambda x: 3 * x / 10, lambda x: x * 0.301),
        (lambda x: md.ops.minimum(x, 100), lambda x: -md.ops.maximum(-x, -100), lambda x: md.ops.minimum(x, 90)),
        (lambda x: md.ops.sum(md.ops.log(x), [1], keepdims=True) + x, None, lambda x: md.ops.log(x) + x),
        (lambda x: md.ops.equal(x, 1), None, lambda x: md.ops.equal(x, 2)),
    ],
)
@pytest.mark.parametrize("as_neuron", [False, True])
def test_load_notices_that_the_users_code_has_changed(tmp_path, first, same, other, as_neuron):
    @dataclass(frozen=True, kw_only=True)
    class Edited(md.Neuron if as_neuron else md.Layer):
        def forward(self, scope, x):
            return function(x)

    @dataclass(frozen=True, kw_only=True)
    class Unchanged(md.Layer):
        def forward(self, scope, x):
            return x * scope.parameter("gain", [x.shape[1]], 0.0)

    function, path = first, tmp_path / "own.h5"
    edited = md.Activation(name="edited", neuron=Edited()) if as_neuron else Edited(name="edited")
    md.Net([md.Input(name="x", shape=(30,)), edited, Unchanged(name="after")], "reference").save(path)
    function = same or first
    load(path)
    function = other
    with pytest.raises(md.SnapshotError, match=r"the code of layer 'edited' computes.*check_code=False"):
        load(path)
    md.load(path, "reference", check_code=False).save(path)
    load(path)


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


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.slow)])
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


def test_a_callback_without_a_name_is_damage(path):
    contents = file.read(path)
    contents.header["solver"]["callbacks"] = [None]
    path.unlink()
    file.write(path, contents)
    with pytest.raises(md.SnapshotError, match="callbacks has no name"):
        training(path.parent).solve(max_iter=6)
