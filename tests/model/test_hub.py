"""Pretrained weights from a folder, and from a stand-in for the hub on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

from bplat import BplatError
from bplat.card import Card
from bplat.model.hub import find_source, load_pretrained


def publish(folder="model", **arguments):
    model = timm.create_model("test_resnet", **arguments).eval()
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def load(name="local-dir:model", classes=3):
    source = find_source(name)
    mean, std, names = list(source.config.mean), list(source.config.std), list(map(str, range(classes)))
    card = Card("m", source.architecture, source.arguments, 32, "squash", mean, std, names, True)
    return load_pretrained(source, card).eval()


def rename_keys(rename):
    weights = load_file("model/model.safetensors")
    save_file({rename(key): value.clone() for key, value in weights.items()}, "model/model.safetensors")


@pytest.mark.parametrize("classes", [3, 1000])
@pytest.mark.parametrize("start", ["", "layer2."])
def test_backbone_weights_under_other_keys_are_refused(classes, start):
    publish()
    rename_keys(lambda key: f"backbone.{key}" if key.startswith(start) else key)
    with pytest.raises(BplatError, match=rf"lacks \d+ of test_resnet's weights, such as {start}.*has backbone\."):
        load(classes=classes)


def test_a_classifier_under_other_keys_is_only_mentioned(capsys):
    published = publish()
    rename_keys(lambda key: key.replace("fc.", "projection."))
    assert torch.equal(load().layer2[0].conv1.weight, published.layer2[0].conv1.weight)
    assert "projection.weight" in capsys.readouterr().err


def test_a_one_channel_model_gives_a_grey_image_its_own_features():
    published, grey = publish(in_chans=1), torch.randn(1, 1, 32, 32)
    config = json.loads(Path("model/config.json").read_text())
    config["pretrained_cfg"] |= {"mean": [0.4], "std": [0.2]}
    Path("model/config.json").write_text(json.dumps(config))
    assert find_source("local-dir:model").config.mean == (0.4, 0.4, 0.4)
    torch.testing.assert_close(load().forward_features(grey.expand(1, 3, 32, 32)), published.forward_features(grey))


def test_a_model_of_four_channels_is_refused():
    publish(in_chans=4)
    with pytest.raises(BplatError, match="takes 4 channels"):
        find_source("local-dir:model")


@pytest.fixture
def hub(monkeypatch):
    """It gives every request the `status` and the `code` that a test sets, and lists the `paths` asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.paths.append(self.path)
            self.send_response(server.status)
            self.send_header("X-Error-Code", server.code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_CONNECT = do_HEAD

        def log_message(self, *_):
            pass

    def point_at(scheme):
        endpoint = f"{scheme}://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    constants = huggingface_hub.constants
    for variable in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)
        monkeypatch.delenv(variable.upper(), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.point_at = [], point_at
        point_at("http")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        huggingface_hub.close_session()  # a client reads the proxy's address as it is made
        yield server
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "status", "code", "cause"),
    [
        ("a/b", 401, "GatedRepo", "a/b is gated"),
        ("a/b", 401, "RepoNotFound", "has no a/b"),
        ("a/b@v2", 404, "RevisionNotFound", "a/b has no revision 'v2'"),
        ("timm/resnet18.a1_in1k@v2", 404, "RevisionNotFound", "timm/resnet18.a1_in1k has no revision 'v2'"),
        ("a/b", 407, "", "the proxy refused"),
    ],
)
def test_the_hubs_refusal_is_named(hub, name, status, code, cause):
    hub.status, hub.code = status, code
    with pytest.raises(BplatError, match=cause):
        find_source(name)


def test_a_proxy_that_wants_a_password_is_named(hub, monkeypatch):
    hub.status, hub.code = 407, ""
    hub.point_at("https")
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{hub.server_port}")
    with pytest.raises(BplatError, match=r"the proxy refused .*407"):
        find_source("a/b")
    assert hub.paths[0] == f"127.0.0.1:{hub.server_port}"  # a CONNECT


@pytest.mark.parametrize("name", ["timm/test_resnet@v2", "test_resnet@v2"])
def test_one_of_timms_own_repositories_is_read_at_a_revision(hub, monkeypatch, name):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder = Path("hub/models--timm--test_resnet")
    published = publish(folder / "snapshots" / ("0" * 40))
    (folder / "refs").mkdir()
    (folder / "refs/v2").write_text("0" * 40)
    assert torch.equal(load(name).layer2[0].conv1.weight, published.layer2[0].conv1.weight)
