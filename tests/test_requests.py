"""The ways in which real clients spell a request, to a real server."""


def test_every_example_in_the_description_is_accepted(server):
    statuses = [
        server.http.request(
            method,
            path.format(name="small", version="1"),
            json=operation["requestBody"]["content"]["application/json"]["example"],
        ).status_code
        for path, operations in server.http.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    ]
    assert len(statuses) >= 10
    assert set(statuses) == {200}
