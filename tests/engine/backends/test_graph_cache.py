import shutil
import sys
from io import BytesIO
from zipfile import ZipFile

import pytest

from alexserve import AlexserveError, Classifier
from alexserve.engine import loading as model_loading
from alexserve.engine.backends.alexnet import graph_cache, loading
from alexserve.engine.backends.alexnet.cpu import cpu_graphs
from alexserve.manifest import read_manifest, read_onnx, weights_in
from tests.support.images import photo


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ALEXSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(model):
    with Classifier(model, device="cpu") as classifier:
        return classifier.predict(photo())


def test_a_second_start_derives_nothing_and_another_model_has_its_own_entry(cache, small_model, monkeypatch):
    cold = [answer(small_model), answer("flowers")]
    monkeypatch.delattr(loading, "cpu_graphs")
    assert [answer(small_model), answer("flowers")] == cold


def rezipped(content, change):
    """A valid zip, with the same names and comment, whose graphs are changed."""
    with ZipFile(BytesIO(content)) as old, ZipFile(changed := BytesIO(), "w") as new:
        new.comment = old.comment
        for name, graph in zip(old.namelist(), change([old.read(name) for name in old.namelist()]), strict=False):
            new.writestr(name, graph)
    return changed.getvalue()


def test_a_damaged_entry_is_not_used_and_is_made_again(cache, small_model):
    answer("flowers")
    [entry] = cache.glob("graphs/*")
    of_another_model = entry.read_bytes()
    entry.unlink()
    cold, manifest = answer(small_model), read_manifest(small_model)
    [entry] = cache.glob("graphs/*")
    sound, graphs = entry.read_bytes(), graph_cache.load_graphs(manifest)
    entry.write_bytes(rezipped(sound, list))
    assert graph_cache.load_graphs(manifest) == graphs
    for damaged in [
        b"",
        sound[:1000],
        sound[:500_000] + bytes(100) + sound[500_100:],
        sound.replace(b"PK\1\2\x14\3\x14\0\0\0\0", b"PK\1\2\x14\3\x14\0\0\0\x08"),  # said to be deflated
        rezipped(sound, lambda _: []),
        rezipped(sound, lambda graphs: graphs[:2]),
        rezipped(sound, lambda graphs: [graphs[1], graphs[0], graphs[2]]),
        rezipped(sound, lambda graphs: [*graphs[:2], b"not a graph"]),
        of_another_model,
    ]:
        entry.write_bytes(damaged)
        assert graph_cache.load_graphs(manifest) is None
    assert answer(small_model) == cold
    assert graph_cache.load_graphs(manifest) == graphs


@pytest.mark.parametrize(
    ("module", "after"), [(model_loading, "read_manifest"), (loading, "load_graphs"), (loading, "read_onnx")]
)
def test_weights_replaced_during_a_start_never_reach_the_cache(
    module, after, cache, small_model, tmp_path, monkeypatch
):
    folder = shutil.copytree(small_model, tmp_path / "copy")
    manifest, step = read_manifest(folder), getattr(module, after)
    original = read_onnx(folder, manifest)
    weights = weights_in(original)

    def then_replace(*arguments):
        result, bias = step(*arguments), weights["fc8.bias"]
        (folder / "model.onnx").write_bytes(original.replace(bias.tobytes(), (bias + 9).tobytes()))
        return result

    monkeypatch.setattr(module, after, then_replace)
    if after == "read_onnx":
        answer(folder)
        expected = cpu_graphs(manifest, weights, manifest.int8.ranges)
        assert graph_cache.load_graphs(manifest) == list(expected)
    else:
        with pytest.raises(AlexserveError, match=r"^\S+model.onnx is damaged"):
            answer(folder)
        assert graph_cache.load_graphs(manifest) is None


def test_the_key_covers_all_the_code_that_builds_graphs(cache, small_model, monkeypatch):
    manifest, modules = read_manifest(small_model), set()
    weights = weights_in(read_onnx(small_model, manifest))
    building = cpu_graphs(manifest, weights, manifest.int8.ranges)
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        graphs = list(building)
    finally:
        sys.setprofile(None)
    ours = {name for name in modules if name.startswith("alexserve.")}
    assert ours == {module.__name__ for module in graph_cache.BUILDERS}

    graph_cache.store_graphs(manifest, graphs)
    assert graph_cache.load_graphs(manifest) == graphs
    monkeypatch.setattr(graph_cache, "_CODE_HASH", "of other code")
    assert graph_cache.load_graphs(manifest) is None


def test_a_cache_that_cannot_be_written_is_no_obstacle(cache, small_model):
    cache.write_text("a file is in the way")
    assert answer(small_model).predictions


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's rules for the home folder")
def test_a_user_with_no_home_can_still_serve(small_model, monkeypatch):
    for name in ("ALEXSERVE_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 2**31 - 7)  # as in a container that is run under any number
    assert answer(small_model).predictions
    with pytest.raises(AlexserveError, match="set ALEXSERVE_CACHE"):
        answer("imagenet")


def test_a_warm_cache_does_not_hide_a_damaged_model(cache, small_model, tmp_path):
    answer(folder := shutil.copytree(small_model, tmp_path / "copy"))
    (folder / "model.onnx").write_bytes(b"")
    with pytest.raises(AlexserveError, match="damaged"):
        answer(folder)


def test_old_entries_go(cache, small_model, monkeypatch):
    monkeypatch.setattr("alexserve.engine.backends.alexnet.graph_cache._MAX_ENTRIES", 1)
    answer(small_model)
    before = set(cache.glob("graphs/*"))
    answer("flowers")
    after = set(cache.glob("graphs/*"))
    assert (len(after), after & before) == (1, set())
