import subprocess
import sys
from pathlib import Path

from bplat.files import write_atomically

WRITER = """
import sys
from pathlib import Path
from bplat.files import replacing

with replacing(Path(sys.argv[1])) as scratch:
    scratch.write_text("whole")
    print("writing", flush=True)
    sys.stdin.read()
"""


def writing(name):
    process = subprocess.Popen([sys.executable, "-c", WRITER, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"writing\n"
    return process


def test_a_write_clears_up_after_a_killed_writer_and_leaves_a_living_one_alone():
    with writing("out/living"), writing("out/killed") as killed:
        killed.kill()
        killed.wait()
        Path("out/.partial-notes").mkdir()
        Path("out/.partial-notes/mine").touch()
        assert len(list(Path("out").glob(".partial-*/killed"))) == 1
        write_atomically(Path("out/next"), "")
    assert {path.name for path in Path("out").iterdir()} == {"living", "next", ".partial-notes"}
    assert Path("out/living").read_text() == "whole"
