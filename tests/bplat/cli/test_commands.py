import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bplat import Classifier
from bplat.machine import map_ahead
from tests.images import CAT, drawn_png

ORT = ["--backend", "onnxruntime", "--device", "cpu"]


def test_a_tree_is_classified_in_order_and_a_bad_file_gets_its_own_row(cli):
    Path("=tree/deeper").mkdir(parents=True)
    Path("=tree/deeper/loop").symlink_to("..")
    files = [Path(f"=tree/deeper/{number:02}.png") for number in range(40)]
    for number, file in enumerate(files):
        file.write_bytes(drawn_png(number)[: 50 if number == 7 else None])
    outcome = cli("classify", "=tree", "--format", "csv", "--top-k", 2, *ORT)
    rows, classifier = list(csv.DictReader(io.StringIO(outcome.out))), Classifier(backend="onnxruntime", device="cpu")
    assert outcome.code == 1
    assert [row["file"] for row in rows] == [f"'{file}" for file in files]
    assert "truncated" in rows.pop(7)["error"]
    del files[7]
    for row, file in zip(rows, files, strict=True):
        best = classifier.classify(file)[0]
        assert (row["label_1"], float(row["score_1"])) == (best.label, pytest.approx(best.score, abs=1e-4))


def test_json_lines_and_the_table_agree(cli):
    first, second = map(json.loads, cli("classify", CAT, "absent.jpg", "--format", "jsonl", *ORT).out.splitlines())
    assert second == {"file": "absent.jpg", "error": "No such file or directory"}
    table = cli("classify", CAT, *ORT)
    assert f"{first['predictions'][0]['label']} {first['predictions'][0]['score']:.1%}" in table.out
    assert "bundled" in table.err


def test_decoding_never_runs_far_ahead_of_its_reader():
    source = iter(range(100_000))
    assert next(map_ahead(str, source)) == "0"
    assert next(source) < 300


def test_a_command_that_lacks_its_extra_prints_the_install_line():
    code = "import sys; sys.modules['torch'] = None; from bplat.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "train", "--data", "x"], capture_output=True, text=True)
    assert "pip install '.[train]'" in done.stderr and len(done.stderr.splitlines()) == 1


def test_bench_compares_each_backend_with_eager(cli):
    table = json.loads(cli("bench", "--json", "--device", "cpu", "--batch-size", 2, "--rounds", 2, "--threads", 1).out)
    baseline, *others = (row["backend"] for row in table["rows"])
    assert [baseline, *sorted(others)] == [f"{name} cpu fp32" for name in ("torch", "onnxruntime", "openvino")]
    assert table["rows"][0]["speed"]["median"] == 1
    assert table["fastest"] == min(table["rows"], key=lambda row: row["ms_per_batch"])


def test_min_score_leaves_cells_empty_and_unfamiliar_follows_the_released_columns(cli):
    header, row = csv.reader(io.StringIO(cli("classify", CAT, "--format", "csv", "--top-k", 2, "--min-score", 0.5).out))
    assert header == ["file", "label_1", "score_1", "label_2", "score_2", "error", "unfamiliar"]
    assert row[1] == "cat" and row[3:] == ["", "", "", "false"]
    assert "no class reaches" in cli("classify", CAT, "--min-score", 1).out


@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch use GNU OpenMP")
def test_pytorchs_idle_threads_spin_only_briefly():
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", "bplat", "export", "--checkpoint", "missing.safetensors"]
    result = subprocess.run(command, env=inherited | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '3000'" in result.stderr
