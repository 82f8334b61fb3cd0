import shutil
import sys

import pytest

from alexserve import AlexserveError, Classifier
from alexserve.engine import loading
from tests.pictures import photo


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


@pytest.mark.parametrize("damage", [lambda old: old[:1000], lambda old: old[:500_000] + bytes(100) + old[500_100:]])
def test_a_damaged_entry_is_made_again(damage, cache, small_model):
    cold = answer(small_model)
    [entry] = cache.glob("graphs/*")
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert answer(small_model) == cold
    assert entry.read_bytes() != damaged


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
    monkeypatch.setattr("alexserve.engine.graph_cache._MOST_ENTRIES", 1)
    answer(small_model)
    before = set(cache.glob("graphs/*"))
    answer("flowers")
    after = set(cache.glob("graphs/*"))
    assert (len(after), after & before) == (1, set())
