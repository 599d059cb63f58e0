import io

import numpy as np
import pytest
from PIL import Image

from bplat import Classifier, pretrained
from bplat.card import Geometry
from bplat.errors import QueryError
from bplat.explain.figure import draw_maps
from bplat.explain.views import Cluster, Maps, read_maps
from bplat.images.fit import field_of_view, to_input
from bplat.model.pixels import PixelModel
from tests.images import CAT

PIXELS = to_input(CAT.read_bytes(), Geometry(32))


@pytest.mark.parametrize("file", [pretrained.GRAPH, pretrained.CHECKPOINT])
def test_the_maps_reproduce_what_eager_pytorch_computed_at_every_position(bundled, file):
    seen = {}
    sbla = bundled[0].blocks[2].attention.sbla
    with sbla.register_forward_hook(lambda _, inputs, output: seen.update(qkv=inputs[0], output=output)):
        PixelModel(*bundled).logits(PIXELS[None])
    values, outputs = seen["qkv"][0, :, :, 2, 1].reshape(64, -1).numpy(), seen["output"].reshape(64, 2, -1)[:, 1]

    classifier, times_picked = Classifier(file, device="cpu"), set()
    for token in range(64):
        maps = classifier.explain(PIXELS, query=((token % 8 + 0.5) / 8, (token // 8 + 0.5) / 8), layer=2, head=1)
        assert maps.token == token
        assert maps.picked_by == [index for index, c in enumerate(maps.clusters) if token in c.queries]
        assert set(np.flatnonzero(maps.attention)) == {key for i in maps.picked_by for key in maps.clusters[i].keys}
        np.testing.assert_allclose(np.array(maps.attention) @ values, outputs[token], atol=1e-4)
        times_picked.add(len(maps.picked_by))
    assert {0, 1, 2} <= times_picked


def test_a_position_is_in_fractions_of_the_image_however_it_was_fitted():
    routed = Classifier(device="cpu").run_with_routing(PIXELS[None])
    assert read_maps(routed, field_of_view(200, 100, Geometry(32, "pad")), (0, 0), None, 0).token == 2 * 8
    with pytest.raises(QueryError, match="crops that position away"):
        read_maps(routed, field_of_view(200, 100, Geometry(32, "crop")), (0.1, 0.5), None, 0)


def test_the_command_draws_a_figure_and_names_a_mistake(cli):
    assert cli("explain", CAT, "--query", "0.3,0.4", "--out", "maps.png").code == 0
    with Image.open("maps.png") as figure:
        assert figure.width == 1200
    assert "from 0 to 5" in cli("explain", CAT, "--layer", 6, "--out", "maps.png").err
    assert "two fractions" in cli("explain", CAT, "--query", "120,80", "--out", "maps.png").err


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
def test_the_figure_lights_the_attended_patch_and_dims_what_the_model_does_not_see(resize):
    attention = [0.0] * 16
    attention[6] = 1.0
    view = field_of_view(200, 100, Geometry(32, resize))
    maps = Maps(0, 1, 0, 1, 4, view, 9, [Cluster([9], [6])], [0], attention)
    with Image.open(io.BytesIO(draw_maps(Image.new("RGB", (200, 100), (0, 250, 0)), maps, "猫 " * 400))) as figure:
        pixels = np.asarray(figure)
    rows, columns = np.nonzero((pixels[..., 0] == 0) & (pixels[..., 1] >= 50))
    whole = pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1, 1]
    query, attended = whole[:, :384], whole[:, -384:]
    y, x = np.argwhere(attended == 250).mean(0) / attended.shape
    assert x == pytest.approx(view[0] + 2.5 / 4 * (view[2] - view[0]), abs=0.01)
    assert y == pytest.approx(view[1] + 1.5 / 4 * (view[3] - view[1]), abs=0.01)
    assert query[0, -1] == (50 if resize == "crop" else 250)
