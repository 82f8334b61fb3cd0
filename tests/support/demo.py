"""Steps and data that the demo's tests share."""

from tests.support.images import photo

KEY = "sésame-1234"
MARKUP = "<img src=x onerror=alert(1)>"
MANY_LABELS = [f"class {number}" for number in range(1000)]
PHONE = {"viewport": {"width": 375, "height": 560}, "is_mobile": True, "has_touch": True}  # less the browser's bars


def result_for(server, content, route="predict", **options):
    return server.http.post(f"/v1/{route}", content=content, params=options).json()["results"][0]


def unlock(demo, key=KEY):
    demo["#key"].fill(key)
    demo["#key"].press("Enter")


def fail_once(demo, route):
    demo.page.route(f"**/v1/{route}*", lambda request: request.fulfill(status=502, body="<h1>Bad</h1>"), times=1)


def alter_results(demo, route, **changes):
    """Makes the page see these fields in place of the server's own."""

    def answer(request):
        reply = request.fetch(post_data=photo(), headers={"content-type": "image/jpeg"}).json()
        reply["results"][0] |= changes
        request.fulfill(json=reply)

    demo.page.route(f"**/v1/{route}?*", answer)


def ranking(*probabilities, labels="abcdef"):
    pairs = enumerate(zip(labels, probabilities, strict=False))
    return [{"index": index, "label": label, "probability": probability} for index, (label, probability) in pairs]
