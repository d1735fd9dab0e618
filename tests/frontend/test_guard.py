"""API keys, and web pages."""

import httpx
import openai
import pytest
from servers import figures

BODY = {"model": "toy", "prompt": "Hi", "max_tokens": 1}
PAGE = "https://page.example"


def post(api, **headers):
    return httpx.post(f"{api.base_url}completions", json=BODY, headers=headers, verify=False)


def test_all_but_health_needs_a_key(serve):
    api = serve(app={"api_keys": ["first", "second"]})
    for key in ("first", "second"):
        assert api.with_options(api_key=key).completions.create(**BODY).choices
    with pytest.raises(openai.AuthenticationError) as refusal:
        api.with_options(api_key="firs").models.list()
    assert refusal.value.code == "invalid_api_key" and "firs" not in str(refusal.value)
    assert post(api).status_code == 401
    for header in (b"first", b"Basic first", b"Bearer", b"Bearer \xff"):
        assert post(api, authorization=header).status_code == 401
    assert post(api, authorization="bearer first", host="gpu1.example").is_success
    assert httpx.get(str(api.base_url.join("/health"))).json() == {"status": "ok"}


def test_a_web_page_is_refused(serve, client):
    api = serve()
    for origin in (PAGE, "null", "http://127.0.0.1:1"):
        response = post(api, origin=origin, **{"content-type": "text/plain"})
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    for name in ("page.example", "127.0.0.1.page.example:80"):  # a name that it has pointed here
        assert post(api, host=name, origin=f"http://{name}").status_code == 403
        assert httpx.get(f"{api.base_url}models", headers={"host": name}).status_code == 403
    assert figures(client, "toy")["passes"] == 0
    for name in ("localhost", "LOCALHOST:8000", "[::1]", "[::1]:8000"):
        assert post(api, host=name).is_success


def test_an_allowed_page_passes_the_browsers_checks(serve):
    api = serve(app={"origins": [PAGE], "api_keys": ["key"]})
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for origin, is_allowed in ((PAGE, True), (f"{PAGE}.other.example", False)):
        preflight = httpx.options(f"{api.base_url}completions", headers=asking | {"origin": origin})
        for response in (preflight, post(api, origin=origin, authorization="Bearer key")):
            assert response.is_success == is_allowed
            assert (response.headers.get("access-control-allow-origin") == origin) == is_allowed
