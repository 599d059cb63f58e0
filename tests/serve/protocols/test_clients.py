"""Clients and proxies as they come."""

import http.client
import json
import socket
import subprocess

import pytest
from playwright.sync_api import expect

from tests.images import CAT, drawn_png
from tests.serve.process import serving
from tests.tools import program

pytest_plugins = ["tests.browser"]

PICTURE = drawn_png(1)
OFFER = (  # as Java's HttpClient sends it
    b"POST /classify?top_k=1 HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nHost: x\r\n"
    b"HTTP2-Settings: AAEAAEAAAAIAAAABAAMAAABkAAQBAAAAAAUAAEAA\r\nUpgrade: h2c\r\n"
)
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(PICTURE), PICTURE)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(PICTURE), PICTURE)


@pytest.fixture(scope="module")
def proxied():
    with serving("--root-path", "/vision/", "--keep-alive-seconds", 1, "--api-key", "secret") as server:
        yield server


@pytest.mark.parametrize("body", [SIZED, CHUNKED], ids=["sized", "chunked"])
@pytest.mark.parametrize("piece", [7, 10**6])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_goes_on(server, body, piece):
    with socket.create_connection(server.address, timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for start in range(0, len(OFFER + body), piece):
                connection.sendall((OFFER + body)[start : start + piece])
            with http.client.HTTPResponse(connection) as reply:
                reply.begin()
                assert (reply.status, len(json.load(reply)["predictions"])) == (200, 1)


def test_curl_with_http2_gets_its_answer(server, eager):
    command = [program("curl"), "-sS", "--noproxy", "*", "--http2", "-F", f"file=@{CAT}", f"{server.url}/classify"]
    assert json.loads(subprocess.check_output(command))["predictions"][0]["label"] == eager.classify(CAT)[0].label


def test_dotnets_extended_file_name_comes_back_as_text(server):
    names = b"name=file; filename=\"=?utf-8?B?54yrIMOpLnBuZw==?=\"; filename*=utf-8''%E7%8C%AB%20%C3%A9.png"
    body = b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n--b--\r\n" % (names, PICTURE)
    assert server.post("/classify/batch", content=body).json()["results"][0]["filename"] == "猫 é.png"


def test_an_idle_connection_is_closed_after_the_time_that_is_set(server, proxied):
    def closed_within(running, seconds):
        with socket.create_connection(running.address, timeout=seconds) as connection:
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
            try:
                while connection.recv(1000):
                    pass
            except TimeoutError:
                return False
            return True

    assert closed_within(proxied, 4)
    assert not closed_within(server, 6)  # uvicorn's own default is 5


@pytest.mark.parametrize("prefix", ["", "/vision"], ids=["stripped", "passed on"])
def test_under_a_root_path_routes_files_and_keys_work_whatever_the_proxy_does(proxied, prefix):
    for path in ("/", "/page/page.js", "/page/sample.jpg", "/docs", "/docs/swagger-ui-bundle.js", "/v2/health/ready"):
        assert proxied.get(prefix + path).status_code == 200
    assert proxied.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/vision"}]
    assert proxied.post(f"{prefix}/classify", content=PICTURE).status_code == 401
    key = {"x-api-key": "secret"}
    assert proxied.post(f"{prefix}/classify", content=PICTURE, headers=key).status_code == 200
    assert "/vision/docs lists" in proxied.get(f"{prefix}/absent", headers=key).json()["error"]


def test_the_api_viewer_needs_nothing_from_outside_the_prefix_and_takes_a_key(proxied, browser):
    with browser.new_page() as page:
        outside = []
        page.route(lambda url: not url.startswith(f"{proxied.url}/vision/"), lambda r: (outside.append(r), r.abort()))
        page.goto(f"{proxied.url}/vision/docs")
        expect(page.locator('[data-path="/embed"]')).to_be_visible()
        expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()
    assert outside == []
