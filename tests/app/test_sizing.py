"""What `--workers auto` chooses."""

import pytest

from alexserve.app import sizing
from alexserve.app.settings import ServerSettings
from alexserve.errors import InvalidRequest
from alexserve.manifest import BUILT_IN


def choose(monkeypatch, cores, gigabytes, models=1, **options):
    monkeypatch.setattr(sizing, "cpu_count", lambda: cores)
    monkeypatch.setattr(sizing, "available_memory", lambda: gigabytes * 1e9)
    return sizing.choose_sizing([BUILT_IN] * models, ServerSettings.checked(options))


@pytest.mark.parametrize(
    ("cores", "gigabytes", "options", "workers", "threads"),
    [
        (1, 64, {}, 1, 1),
        (8, 64, {}, 8, 8),
        (96, 64, {}, 16, 96),
        (8, 0.5, {}, 1, 8),
        (8, 64, {"threads": 2}, 1, 2),
        (8, 0.5, {"workers": "3"}, 3, 8),
        (8, 64, {"workers": "3", "threads": 2}, 3, 2),
    ],
)
def test_workers_and_threads(monkeypatch, cores, gigabytes, options, workers, threads):
    assert choose(monkeypatch, cores, gigabytes, **options)[:2] == (workers, threads)


def test_larger_models_and_limits_leave_room_for_fewer_workers(monkeypatch):
    def workers(models, **options):
        return choose(monkeypatch, 16, 3.2, models, **options).workers

    sharing = workers(30)
    assert workers(1) > sharing > workers(30, precision="fp32")
    assert workers(30, max_megapixels=20) > sharing
    monkeypatch.setattr(sizing, "_has_temporary_folder", lambda: False)
    assert workers(30) < sharing


@pytest.mark.parametrize("workers", ["0", "many", "1.5"])
def test_a_bad_count_is_refused(workers):
    with pytest.raises(InvalidRequest, match="auto, or a whole number"):
        ServerSettings.checked({"workers": workers})


@pytest.mark.parametrize(
    ("cgroup", "limits", "expected"),
    [
        ("0::/", {}, 8192),
        ("0::/", {"memory.max": "max"}, 8192),
        ("0::/", {"memory.max": "5000"}, 5000),
        ("0::/slice/unit", {"slice/memory.max": "3000", "slice/unit/memory.max": "max"}, 3000),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "2000"}, 2000),
    ],
)
def test_a_containers_limit_counts(tmp_path, cgroup, limits, expected):
    files = {"proc/meminfo": "MemTotal:  16 kB\nMemAvailable:   8 kB", "proc/self/cgroup": cgroup}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sizing.available_memory(tmp_path) == expected
