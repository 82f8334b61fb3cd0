import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from alexserve import AlexserveError, Classifier, export_model
from alexserve.engine import loading as model_loading
from alexserve.engine.backends import graph_cache, sessions
from alexserve.engine.backends.alexnet import loading
from alexserve.engine.backends.alexnet.cpu import cpu_graphs
from alexserve.engine.backends.interface import Passes
from alexserve.engine.backends.onnx import backend as onnx_backend
from alexserve.manifest import read_manifest, read_onnx, weights_in
from tests.support import onnx_graphs
from tests.support.images import photo

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ALEXSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Gets an item each time that graphs are built."""
    calls = []
    monkeypatch.setattr(loading, "cpu_graphs", lambda *arguments: calls.append(1) or cpu_graphs(*arguments))
    return calls


@pytest.fixture(scope="module")
def graphs(small_model):
    manifest = read_manifest(small_model)
    return list(cpu_graphs(manifest, weights_in(read_onnx(small_model, manifest)), manifest.int8))


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    file, labels = onnx_graphs.save(onnx_graphs.model(), folder := tmp_path_factory.mktemp("imported"))
    return export_model(file, folder / "net", labels=labels, mean=(0.5,) * 3, std=(0.5,) * 3)


def answer(model, precision="auto"):
    with Classifier(model, device="cpu", precision=precision) as classifier:
        return classifier.predict(photo())


def entries(folder):
    return {path.parent for path in folder.glob("*graphs*/*/checksums")}


def contents(entry):
    return {path.name: path.read_bytes() for path in entry.iterdir()}


def test_a_second_start_derives_nothing_and_each_model_and_precision_has_its_own_entry(small_model, builds):
    def answers():
        return [answer(small_model), answer("flowers"), answer("flowers", "fp32")]

    assert answers() == answers()
    assert len(builds) == 3


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_an_imported_model_is_built_once_and_answers_as_it_does_uncached(imported, precision, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_loading, "cached_graphs", lambda *_: None)
        expected = answer(imported, precision)
    assert answer(imported, precision) == expected
    monkeypatch.setattr("alexserve.engine.backends.onnx.graphs.body", None)
    assert answer(imported, precision) == expected


@on_linux
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_each_session_runs_on_the_weights_in_the_cache(cache, small_model, precision):
    backend = model_loading.LoadedModel("small", small_model, "cpu", precision, threads=2).backend
    [entry] = entries(cache)
    batch = [backend.prepare(backend.grey_image(), 1)]

    def logits():
        return np.array([backend.run_batch(batch, Passes(1), (), all_cores)[0].logits for all_cores in (False, True)])

    places = list(packed_weights(entry / "2.onnx"))
    assert len(places) == 3
    for place in places:  # a change to the file shows in the answers only if no session has a copy
        before = logits()
        erase_half(entry / "2.data", *place)
        assert (logits() != before).any(axis=-1).all()


def erase_half(path, offset, length):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length // 2))


def packed_weights(path):
    """Where they are in the data file. ONNX Runtime writes KEY|OFFSET;LENGTH;CHECKSUM."""
    for tensor in onnx.load(path, load_external_data=False).graph.initializer:
        for each in tensor.external_data:
            if each.key.startswith("prepacked"):
                yield tuple(map(int, each.value.split("|")[1].split(";")[:2]))


def test_weights_that_were_packed_for_another_cpu_are_not_used(cache, small_model, builds):
    expected, [entry] = answer(small_model), entries(cache)
    for place in packed_weights(entry / "2.onnx"):
        erase_half(entry / "2.data", *place)
    head = onnx.load(entry / "2.onnx", load_external_data=False)
    for each in (each for tensor in head.graph.initializer for each in tensor.external_data):
        each.value = each.value.replace("|", "0|", 1)  # other contents have another hash
    (entry / "2.onnx").write_bytes(head.SerializeToString())
    (entry / "checksums").write_bytes(graph_cache._checksums(entry))
    assert (answer(small_model), len(builds)) == (expected, 1)


def test_of_those_that_start_together_only_one_builds(small_model, graphs):
    calls, manifest = [], read_manifest(small_model)

    def build():
        calls.append(time.sleep(0.1))
        return graphs

    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: graph_cache.cached_graphs(manifest, "int8", False, build), range(3)))
    assert (len(calls), len(files[0])) == (1, 3)
    assert files[0] == files[1] == files[2]


def test_a_damaged_entry_is_made_again(cache, small_model, graphs):
    answer("flowers")
    [of_another_model] = entries(cache)
    head = graph_cache.cached_graphs(read_manifest(small_model), "int8", False, lambda: graphs)[-1]
    entry, data = head.parent, head.with_suffix(".data")
    sound = contents(entry)
    for damage in [
        head.unlink,
        (entry / "checksums").unlink,
        lambda: head.write_bytes(b"not a graph"),
        lambda: data.write_bytes(sound[data.name][:1000]),
        lambda: data.write_bytes(sound[data.name][:500_000] + bytes(100) + sound[data.name][500_100:]),
        lambda: shutil.copy(entry / "0.onnx", entry / "1.onnx"),
        lambda: shutil.copy(head, entry / "3.onnx"),
        lambda: shutil.copytree(of_another_model, entry, dirs_exist_ok=True),
    ]:
        damage()
        graph_cache.cached_graphs(read_manifest(small_model), "int8", False, lambda: graphs)
        assert contents(entry) == sound


@pytest.mark.parametrize(
    ("module", "after"), [(model_loading, "read_manifest"), (loading, "verify_onnx"), (loading, "read_onnx")]
)
def test_weights_replaced_during_a_start_never_reach_the_cache(
    module, after, cache, small_model, tmp_path, monkeypatch
):
    folder = shutil.copytree(small_model, tmp_path / "copy")
    original, step = (folder / "model.onnx").read_bytes(), getattr(module, after)

    def then_replace(*arguments):
        result, bias = step(*arguments), weights_in(original)["fc8.bias"]
        (folder / "model.onnx").write_bytes(original.replace(bias.tobytes(), (bias * 9).tobytes()))
        return result

    monkeypatch.setattr(module, after, then_replace)
    if after == "read_onnx":
        cold = answer(folder)
        monkeypatch.setattr(module, after, step)
        shutil.rmtree(cache)
        assert answer(small_model).predictions == cold.predictions
    else:
        with pytest.raises(AlexserveError, match=r"^\S+model.onnx is damaged"):
            answer(folder)
        assert not entries(cache)


def test_the_key_covers_all_the_code_that_builds_graphs(cache, small_model, imported, graphs, monkeypatch):
    manifest, modules = read_manifest(small_model), {sessions.__name__}
    building = cpu_graphs(manifest, weights_in(read_onnx(small_model, manifest)), manifest.int8)
    other = read_manifest(imported)
    stored = onnx.load_from_string(read_onnx(imported, other))
    building_other = onnx_backend.body_graphs(stored, other.preprocessing, "int8", other.int8, [1])
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        list(chain(building, building_other))
    finally:
        sys.setprofile(None)
    ours = {Path(sys.modules[name].__file__) for name in modules if name.startswith("alexserve.")}
    assert len(ours) > 10
    assert ours <= set(graph_cache.BUILDERS)

    for guard in (False, True):
        graph_cache.cached_graphs(manifest, "int8", guard, lambda: graphs)
    for name in (f"{graph_cache.__name__}._CODE_HASH", "onnxruntime.__version__"):
        monkeypatch.setattr(name, "another")
        graph_cache.cached_graphs(manifest, "int8", False, lambda: graphs)
    assert len(entries(cache)) == 4


def test_the_temporary_folder_stands_in_for_a_cache_that_cannot_be_written(cache, temporary, small_model, builds):
    cache.write_text("a file is in the way")
    assert answer(small_model) == answer(small_model)
    assert len(builds) == len(entries(temporary)) == 1


@on_linux
def test_a_temporary_folder_that_others_can_write_to_is_not_used(cache, temporary, small_model, builds):
    cache.write_text("a file is in the way")
    expected, [entry] = answer(small_model), entries(temporary)
    entry.parent.chmod(0o777)
    assert (answer(small_model), len(builds)) == (expected, 2)


@on_linux
def test_a_disk_that_fills_up_leaves_no_entry(cache, temporary, small_model, graphs):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(graphs[-1]) + 1000, before[1]))  # no room for the packed weights
    try:
        files = graph_cache.cached_graphs(read_manifest(small_model), "int8", False, lambda: graphs[-1:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert files is None
    assert not [*cache.glob("*/*/*"), *temporary.glob("*/*/*")]


@on_linux
def test_a_user_with_no_home_can_still_serve(small_model, monkeypatch):
    for name in ("ALEXSERVE_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 2**31 - 7)  # as in a container that is run under any number
    assert answer(small_model).predictions
    with pytest.raises(AlexserveError, match="set ALEXSERVE_CACHE"):
        answer("imagenet")


def test_a_warm_cache_does_not_hide_a_damaged_model(small_model, tmp_path):
    answer(folder := shutil.copytree(small_model, tmp_path / "copy"))
    (folder / "model.onnx").write_bytes(b"")
    with pytest.raises(AlexserveError, match="damaged"):
        answer(folder)


def test_a_disk_with_little_room_is_left_to_others(cache, temporary, small_model, graphs, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=3 * len(graphs[-1])))
    assert answer(small_model).predictions
    assert not [*cache.glob("*/*/*"), *temporary.glob("*/*/*")]


def test_the_entry_that_was_used_longest_ago_goes_first(small_model, graphs, monkeypatch):
    def entry(precision):
        return graph_cache.cached_graphs(read_manifest(small_model), precision, False, lambda: graphs[:1])[0].parent

    monkeypatch.setattr(graph_cache, "_MAX_ENTRIES", 2)
    os.utime(first := entry("int8"), (1, 1))
    os.utime(second := entry("fp32"), (2, 2))
    entry("int8")
    entry("fp16")
    assert (first.exists(), second.exists()) == (True, False)


def test_old_entries_go(cache, small_model, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MAX_ENTRIES", 1)
    answer(small_model)
    before = entries(cache)
    (of_an_earlier_release := cache / "graphs" / f"{'0' * 64}.zip").touch()
    answer("flowers")
    assert (len(entries(cache)), entries(cache) & before) == (1, set())
    assert not of_an_earlier_release.exists()
