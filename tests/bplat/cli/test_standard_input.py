"""`bplat classify -`."""

import io
import json
import os
import sys
from pathlib import Path

from PIL import Image


def test_paths_come_from_standard_input_as_shells_and_editors_write_them(cli, monkeypatch):
    names = ["a b.png", os.fsdecode(b"caf\xe9.png"), "folder/c.png"]
    Path("folder").mkdir()
    for name in names:
        Image.new("RGB", (8, 8), "red").save(name)
    lines = b"\xef\xbb\xbfa b.png\r\n\r\ncaf\xe9.png\nfolder\nmissing.png"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    result = cli("classify", "-", "--format", "jsonl", "--threads", 1)
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert [row["file"] for row in rows if "predictions" in row] == names
    assert result.code == 1 and "1 of 4 files" in result.err
