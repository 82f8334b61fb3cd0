"""/v1/monitor, its page, the metrics of predictions, and the alert rules in a real Prometheus."""

import base64
import json
import re
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import Demo, chromium
from tests.support.images import photo
from tests.support.processes import ROOT, eventually, run, serving
from tests.support.tiny_model import write_tiny_model

KEY = "open-sesame"
MARKUP = '<img src=x>\n"\\'
RULES = ROOT / "app" / "monitoring" / "alerts.yml"
DRAWINGS = [("f", (str(seed), photo(seed))) for seed in range(30)]

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    tiny = write_tiny_model(tmp_path_factory.mktemp("models") / "tiny", [MARKUP, f"{MARKUP}2"])
    with serving("flowers", tiny, f"idle={tiny}", env={"ALEXSERVE_API_KEY": KEY}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def reply(watched):
    """Both models see thirty drawings, which are no flowers."""
    watched.predict(files=DRAWINGS, crops=1, model="tiny")
    return watched.predict(files=[*DRAWINGS, ("f", ("bad", b"?"))], crops=1).json()


def window_of(server, model):
    return server.http.get("/v1/monitor", params={"model": model}).json()


def test_the_window_and_the_metrics_agree_with_the_replies(watched, reply):
    results, window = reply["results"][:-1], window_of(watched, "flowers")
    tops = [result["predictions"][0] for result in results]
    assert (window["version"], window["images"], window["drift"]) == (reply["version"], 30, True)
    assert window["labels"] == Counter(top["label"] for top in tops)
    model = {"model": "flowers", "version": reply["version"]}
    for label, count in window["labels"].items():
        assert watched.metric("alexserve_predictions_total", **model, label=label) == count
    for field, metric, values in [
        ("confidence", "alexserve_confidence_sum", [top["probability"] for top in tops]),
        ("unfamiliar", "alexserve_unfamiliar_total", [result["unfamiliar"] for result in results]),
        ("set_size", "alexserve_set_size_sum", [len(result["prediction_set"]) for result in results]),
    ]:
        assert 30 * window[field] == pytest.approx(sum(values)) == watched.metric(metric, **model)
    assert watched.metric("alexserve_drift_score", **model) == window["drift_score"]


def test_a_model_without_calibration_or_images(watched, reply):
    for name, images in (("tiny", 30), ("idle", 0)):
        window = window_of(watched, name)
        assert (window["images"], window["unfamiliar"], window["drift"]) == (images, None, False)
    assert window_of(watched, "nobody")["code"] == "unknown_model"


def test_every_protocol_is_watched(server):
    before = server.metric("alexserve_set_size_count", model="flowers")
    for path in ("/v1/uncertainty", "/v1/explain", "/hf/flowers", "/predictions/flowers", "/v1/embed"):
        server.http.post(path, content=photo()).raise_for_status()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(photo()).decode()]}
    server.http.post("/v2/models/flowers/infer", json={"inputs": [tensor]}).raise_for_status()
    assert server.metric("alexserve_set_size_count", model="flowers") == before + 5  # an embedding has no label


@pytest.mark.parametrize("header", ["", "Bearer wrong"])
def test_without_the_key_the_metrics_name_nothing(watched, reply, header):
    text = watched.http.get("/metrics", headers={"authorization": header}).raise_for_status().text
    assert "alexserve_requests_total" in text
    assert not re.search(f"flowers|tiny|label=|model=|{reply['version']}", text)


def test_the_page_plots_the_window(watched, reply):
    with chromium() as browser:
        page = Demo(browser.new_page())
        page.page.goto(f"{watched.url}/monitor")
        page["#key"].fill(KEY)
        page["#key"].press("Enter")
        expect(page["#status"]).to_have_text("The images have drifted")
        window = window_of(watched, "flowers")
        expect(page["#labels .count"]).to_have_text([str(count) for count in window["labels"].values()])
        heights = page["#histogram i"].evaluate_all("columns => columns.map(each => parseFloat(each.style.height))")
        counts = window["novelty_histogram"]
        assert heights == pytest.approx([100 * count / max(counts) for count in counts], abs=0.01)
        page["#model"].select_option("tiny")
        expect(page["#status"]).to_contain_text("not calibrated")
        expect(page["#labels .label"].first).to_contain_text("<img src=x>")
        expect(page["#histogram"]).to_be_hidden()
        assert not page.faults


@needs_prometheus
def test_promtool_passes_the_rules_and_the_metrics(watched, reply):
    done = run("test", "rules", Path(__file__).with_name("alert_cases.yml"), command=["promtool"])
    assert done.returncode == 0, done.stdout + done.stderr
    text = watched.http.get("/metrics").text
    done = run("check", "metrics", command=["promtool"], input=text)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_prometheus
def test_prometheus_scrapes_the_server_and_notices_the_drift(watched, reply, tmp_path):
    target = {"targets": [watched.url.removeprefix("http://")]}
    job = {"job_name": "alexserve", "authorization": {"credentials": KEY}, "static_configs": [target]}
    often = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    (tmp_path / "config").write_text(json.dumps({"global": often, "rule_files": [str(RULES)], "scrape_configs": [job]}))
    command = ["prometheus", "--config.file=config", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as prometheus:
        try:
            address = eventually(lambda: re.search(r"Listening on.*?(127.0.0.1:\d+)", (tmp_path / "log").read_text()))

            def alerts():
                with suppress(json.JSONDecodeError):  # still starting
                    return httpx.get(f"http://{address[1]}/api/v1/alerts", trust_env=False).json()["data"]["alerts"]

            [alert] = eventually(alerts)
        finally:
            prometheus.kill()
    assert (alert["labels"]["alertname"], alert["labels"]["version"]) == ("AlexserveDrift", reply["version"])
