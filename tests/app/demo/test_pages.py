"""How the pages are served: their files, the API docs, and a path prefix."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
from fastapi import FastAPI
from playwright.sync_api import expect

from alexserve.app.pages import add_pages
from tests.support.demo import result_for
from tests.support.images import photo
from tests.support.processes import ROOT


def behind_prefix(base):
    """Stands in for a proxy that serves the server under `base`."""

    def strip_prefix(page):
        page.route(f"{base}**", lambda route: route.continue_(url=route.request.url.replace("/vision/", "/")))

    return strip_prefix


def test_the_pages_need_no_key_and_name_no_model(locked_server):
    assets = [f"/static/{path.name}" for path in (ROOT / "app/static").iterdir()]
    for path in ["/", "/docs", "/monitor", "/static/swagger-ui/swagger-ui.css", *assets]:
        reply = locked_server.http.get(path)
        assert reply.status_code == locked_server.http.head(path).status_code == 200, path
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert (reply.headers["cache-control"], reply.headers["x-content-type-options"]) == ("no-cache", "nosniff")
        assert b"secret" not in reply.content
        assert locked_server.http.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304
    for path in ("demo.py", "..%2Fdemo.py", "%2E%2E", "swagger-ui/..%2Fcore.py", "%00", "x" * 300):
        assert locked_server.http.get(f"/static/{path}").json()["code"] == "not_found", path


def test_scripts_keep_their_type_whatever_the_system_calls_them(monkeypatch):
    monkeypatch.setattr("starlette.responses.guess_type", lambda _: ("text/plain", None))  # as some Windows machines do
    add_pages(app := FastAPI())
    with ThreadPoolExecutor() as apart:  # from Playwright's event loop
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        for path in ("/static/main.js", "/static/swagger-ui/swagger-ui-bundle.js"):
            reply = apart.submit(asyncio.run, client.get(path)).result()
            assert reply.headers["content-type"] == "text/javascript; charset=utf-8"


def test_the_api_link_keeps_the_images(visit, server):
    demo = visit()
    demo.upload(("a.jpg", photo()))
    with demo.page.context.expect_page() as opened:
        demo.page.get_by_role("link", name="API").click()
    expect(opened.value).to_have_url(f"{server.url}/docs")
    opened.value.close()
    demo.expect_bars(result_for(server, photo()))


def test_the_api_docs_need_no_other_host_and_their_example_works_under_a_path_prefix(visit, server):
    base = f"{server.url}/vision/"
    docs = visit(base, "docs", before=behind_prefix(base))
    operation = docs[".opblock"].filter(has=docs["[data-path='/v1/predict']"])
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_label("Request content type").select_option("application/json")
    expect(operation.locator("textarea")).to_have_value(re.compile('"image'))
    with docs.page.expect_response("**/v1/predict*") as executed:
        operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text("predictions")
    assert executed.value.status == 200
    expect(docs[".request-url"]).to_contain_text(f"{base}v1/predict")
    expect(docs[".errors-wrapper"]).to_have_count(0)


def test_it_works_under_a_path_prefix(visit, server):
    base = f"{server.url}/vision/"
    demo = visit(base, before=behind_prefix(base))
    demo["#sample"].click()
    expect(demo["#heatmap"]).to_be_visible()
    expect(demo["#curl"]).to_contain_text(f"{base}v1/predict?")
