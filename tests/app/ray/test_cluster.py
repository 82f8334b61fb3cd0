"""`alexserve cluster`. Ray itself runs only in namespaces of its own, where it reaches nothing and outlives nothing."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.processes import ROOT, error_line, run

WITHOUT_RAY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['ray'] = None; from alexserve.cli.main import main; main()",
]
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]
# Ray kills a proxy that is slow to answer, as one may be beside other busy tests.
PATIENT = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60", "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60"}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ([], 'pip install ".[ray]"'),
        (["--api-key=open-sesame"], "ALEXSERVE_API_KEY"),
        (["--replicas=3", "--max-replicas=2"], "--max-replicas"),
        (["--device=cuda"], "--gpu-share"),
        (["--device=cpu", "--gpu-share=0.5"], "idle"),
        (["--gpu-share=2"], "gpu_share"),
    ],
)
def test_a_mistake_is_one_line(options, advice):
    done = run("cluster", *options, command=WITHOUT_RAY)
    assert advice in error_line(done)
    assert "sesame" not in done.stderr


@pytest.mark.parametrize("scenarios", ["TestTwoNodes", "TestOneMachine"])
def test_on_ray(scenarios):
    pytest.importorskip("ray")
    try:
        trial = run("true", command=ISOLATED)
    except FileNotFoundError:
        pytest.skip("Ray needs a network namespace of its own, and there is no `unshare`")
    if trial.returncode:
        pytest.skip(f"Ray needs a network namespace of its own: {trial.stderr.strip()}")
    with TemporaryDirectory() as scratch:  # short, as Ray puts sockets in it
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": scratch, "RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0", **PATIENT}
        chosen = f"{Path(__file__).with_name('scenarios.py')}::{scenarios}"
        options = ["--noconftest", "-x", "-p", "no:cacheprovider", f"--basetemp={scratch}/tests"]
        done = run(sys.executable, "-m", "pytest", *options, chosen, command=ISOLATED, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
