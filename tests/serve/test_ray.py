import json
import subprocess
import sys
from pathlib import Path

from tests.images import CAT


def test_killing_one_of_two_replicas_loses_only_the_requests_that_it_held(eager):
    script = Path(__file__).with_name("ray_cluster.py")
    done = subprocess.run([sys.executable, script, CAT], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    seen, label = json.loads(Path("seen.json").read_text()), eager.classify(CAT)[0].label
    assert len([answer for answer in seen["answers"] if answer != label]) <= 4  # there are four callers
    assert seen["answers"][-20:] == [label] * 20
    assert "empty" in seen["refusal"]["error"]
    assert seen["models"] == [eager.card.name, "second"]
    assert (seen["second"]["model"], seen["second"]["ignored"]) == ("second", ["x"])
    assert len(list(Path("kept", eager.card.name, label).iterdir())) == 1  # once, by two replicas
    assert seen["statuses"] == [200, 200, 404]
