"""`bplat bench` on an architecture that has not been trained."""

import json

import pytest

QUICK = ["--json", "--device", "cpu", "--batch-size", 1, "--rounds", 2, "--threads", 1]


def test_it_times_a_named_architecture_in_fp32_and_int8(cli):
    table = json.loads(cli("bench", "--arch", "test_vit", "--img-size", 32, *QUICK).out)
    assert (table["model"], table["size"], table["trained"]) == ("test_vit-untrained", 32, False)
    assert {"torch cpu fp32", "onnxruntime cpu fp32", "onnxruntime cpu int8"} <= {
        row["backend"] for row in table["rows"]
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arch", "resnet_18"], "did you mean resnet18"),
        (["--arch", "resnet18", "--variant", "n"], "just one of"),
        (["--img-size", 64], "need --arch or --variant"),
        (["--variant", "n", "--img-size", 48, "--patch-size", 16], "use 32 or 64"),
        (["--arch", "test_vit", "--img-size", 8], "cannot take 8 px"),
    ],
)
def test_a_request_that_cannot_be_met_names_its_cause(cli, flags, cause):
    result = cli("bench", *flags, *QUICK)
    assert result.code == 1 and cause in result.err
