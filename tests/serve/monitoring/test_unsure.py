"""The folder of unsure images. test_answers.py has it behind a real server."""

import io
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from PIL.ExifTags import GPS, IFD, Base
from PIL.PngImagePlugin import PngInfo

from bplat.data.files import is_image_name
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.errors import BplatError
from bplat.images.bundled import drawn_images
from bplat.images.decode import as_seen, open_image
from bplat.images.formats import accepted_formats
from bplat.serve.monitoring import unsure
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.monitoring.unsure import UnsureFolder, folder_name
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import MIB, Settings, check_folder
from tests.images import drawn_png, encode
from tests.serve.monitoring.test_metrics import samples
from tests.serve.process import until

KEPT = Path("kept")


class Keeper:
    """What one worker has."""

    def __init__(self, **flags):
        chosen = Settings(keep_unsure=KEPT.absolute(), **flags)
        self.metrics, self.offered = Metrics(Limits(chosen)), 0
        self.folder = UnsureFolder(chosen, self.metrics)

    def offer(self, content, label="cat"):
        self.folder.offer("m", content, label, 0.5, None)
        self.offered += 1

    def results(self):
        def all_counted():
            found = samples(self.metrics.exposition().decode(), "bplat_unsure_total")
            return sum(found.values()) == self.offered and {key[2][1]: count for key, count in found.items()}

        return until(all_counted)


def noise(rng, side):
    """A PNG of a little over three bytes a pixel."""
    return encode(rng.integers(0, 256, (side, side, 3), np.uint8))


def kept_files():
    return sorted(KEPT.glob("*/*"))


def test_an_image_is_kept_if_it_scores_under_the_bound_or_is_unfamiliar():
    keeper = Keeper(unsure_below=0.7)
    cases = {"sure": (0.7, False), "cannot tell": (0.7, None), "low": (0.69, None), "unfamiliar": (1, True)}
    for seed, (label, (score, unfamiliar)) in enumerate(cases.items()):
        keeper.folder.offer("m", drawn_png(seed), label, score, unfamiliar)
    keeper.offered = 2
    assert keeper.results() == {"saved": 2}
    assert [(file.parent.name, file.read_bytes()) for file in kept_files()] == [
        ("low", drawn_png(2)),
        ("unfamiliar", drawn_png(3)),
    ]


def seen(content):
    return np.asarray(as_seen(open_image(content, 100), 100))


def keep(content):
    keeper = Keeper()
    keeper.offer(content)
    assert keeper.results() == {"saved": 1}
    (file,) = kept_files()
    assert is_image_name(str(file)) and Image.registered_extensions()[file.suffix] == identify(file.read_bytes())
    return file.read_bytes()


def identify(content):
    return Image.open(io.BytesIO(content)).format


@pytest.mark.parametrize("form", [*accepted_formats(), "MPO"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_kept_image_looks_the_same_and_tells_nothing_else(form, orientation):
    exif, text = Image.Exif(), PngInfo()
    exif[Base.Orientation], exif[Base.Artist] = orientation, "SECRET"
    if form != "TIFF":
        exif.get_ifd(IFD.GPSInfo)[GPS.GPSMapDatum] = "SECRET"
    text.add_text("Author", "SECRET")
    image = Image.fromarray(drawn_images([1], 48)[0][:32])
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"exif": exif.tobytes(), "xmp": b"<x>SECRET</x>", "comment": "SECRET", "icc_profile": profile}
    options |= {"save_all": True, "append_images": [image]} if form == "MPO" else {"pnginfo": text}
    sent = encode(image, form, **options) + b"SECRET" * (form not in ("AVIF", "HEIF"))
    assert b"SECRET" in sent
    kept = keep(sent)
    assert b"SECRET" not in kept and np.array_equal(seen(kept), seen(sent))
    found = Image.open(io.BytesIO(kept))
    assert set(found.getexif()) <= {Base.Orientation} and getattr(found, "n_frames", 1) == 1
    assert found.info.get("icc_profile") == (profile if form in ("JPEG", "MPO") else None)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"keep_rgb": True}], ids=str
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_loses_a_comment_before_any_scan_and_nothing_more(mode, options):
    plain = encode(Image.fromarray(drawn_images([1], 48)[0]).convert(mode), "JPEG", **options)
    assert keep(plain.replace(b"\xff\xda", b"\xff\xfe\x00\x08SECRET\xff\xda")) == plain


def test_a_stopping_service_waits_for_a_slow_disk():
    keeper, slow_disk = Keeper(), FileLock(KEPT / ".lock", thread_local=False)
    slow_disk.acquire()
    for seed in range(100):
        keeper.offer(drawn_png(seed))
    threading.Timer(1.5, slow_disk.release).start()
    keeper.folder.flush()
    assert len(kept_files()) == 100


def test_a_repeat_is_saved_once_wherever_it_has_been_moved():
    first, restarted = Keeper(), Keeper()
    first.offer(drawn_png(1))
    first.offer(drawn_png(1), "dog")
    assert first.results() == {"saved": 1, "repeat": 1}
    (file,) = kept_files()
    (KEPT / "checked/lynx").mkdir(parents=True)
    file.rename(KEPT / "checked/lynx" / file.name)
    restarted.offer(drawn_png(1))
    assert restarted.results() == {"repeat": 1}
    assert len(unlabelled_samples(KEPT)) == 1


def test_a_corrected_folder_is_a_data_set_even_if_a_subfolder_is_left_empty():
    keeper = Keeper()
    for seed, label in enumerate(["bird", "cat", "dog"]):
        keeper.offer(drawn_png(seed), label)
    keeper.results()
    (wrong,) = (KEPT / "bird").iterdir()
    wrong.rename(KEPT / "cat" / wrong.name)
    assert [sample.label for sample in open_dataset(KEPT, quiet=True).splits["train"]] == ["cat", "cat", "dog"]


def test_classes_with_odd_names_stay_inside_and_are_read_back():
    same = ["hot dog", ".NET", "..", ".", "README", "猫", "a\\b", "50%2F", "-rf", "café", "x" * 255]
    changed = {"../x": "..%2Fx", "/etc/x": "%2Fetc%2Fx", "a\0b\n": "a%00b%0A"}
    long = ["猫" * 200 + "a", "猫" * 200 + "b"]
    keeper, labels = Keeper(), [*same, *changed, *long]
    for seed, label in enumerate(labels):
        keeper.offer(drawn_png(seed), label)
    assert keeper.results() == {"saved": len(labels)}
    assert os.listdir() == ["kept"] and len(kept_files()) == len(labels)  # noqa: PTH208
    classes = set(open_dataset(KEPT, quiet=True).classes)
    assert len(classes) == len(unlabelled_samples(KEPT)) == len(labels)
    assert {name for name in classes if "~" not in name} == {*same, *changed.values()}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("./\\\0 a猫"), max_size=300) | st.text())
def test_any_class_has_one_visible_subfolder(label):
    name = folder_name(label)
    assert Path(name).parts == (name,) and not name.startswith(".") and "\0" not in name
    assert len(os.fsencode(name)) <= 255


def test_the_limit_holds_across_workers_and_restarts_and_taking_files_away_makes_room():
    rng, workers = np.random.default_rng(0), [Keeper(keep_unsure_mib=1) for _ in range(3)]
    for number in range(30):
        workers[number % 3].offer(noise(rng, 182))
    assert sum(worker.results().get("saved", 0) for worker in workers) == len(kept_files()) == 10
    assert sum(file.stat().st_size for file in KEPT.rglob("*") if file.is_file()) <= MIB
    restarted, content = Keeper(keep_unsure_mib=1), noise(rng, 182)
    restarted.offer(content)
    assert restarted.results() == {"full": 1}
    kept_files()[0].unlink()
    restarted.offer(content)
    assert restarted.results() == {"full": 1, "saved": 1}
    assert len(kept_files()) == 10


def test_a_stuck_disk_holds_up_nobody_and_a_bounded_amount_waits_for_it_and_its_loss_is_logged(monkeypatch):
    keeper, content, lines = Keeper(), drawn_png(1).ljust(16 * MIB), []
    monkeypatch.setattr(unsure, "log", lambda message, level, **fields: lines.append((message, fields.get("images"))))
    with FileLock(KEPT / ".lock"):
        for _ in range(10):
            keeper.offer(content)
        keeper.folder.flush(0.01)
        assert not kept_files() and lines[-1] == ("unsure images were lost", 4)
    assert keeper.results() == {"saved": 1, "repeat": 3, "busy": 6}


def test_a_full_disk_leaves_no_part_of_an_image_and_no_empty_class():
    keeper = Keeper()
    keeper.offer(drawn_png(1))
    keeper.results()
    (KEPT / ".incoming").symlink_to("/dev/full")
    keeper.offer(drawn_png(2), "dog")
    assert keeper.results() == {"saved": 1, "failed": 1}
    assert {file.name for file in KEPT.iterdir()} - {".lock"} == {".index", "cat"}
    keeper.offer(drawn_png(2), "dog")
    assert keeper.results() == {"saved": 2, "failed": 1}


def test_the_whole_folder_can_be_taken_away_and_is_made_again_for_its_owner_alone():
    keeper = Keeper()
    for name in ("monday", "tuesday"):
        keeper.offer(drawn_png(1))
        keeper.results()
        with FileLock(KEPT / ".lock"):  # until the keeper has finished
            KEPT.rename(name)
        assert len(unlabelled_samples(name)) == 1
        made = [Path(name), Path(name, ".index"), Path(name, "cat"), *Path(name, "cat").iterdir()]
        assert [path.stat().st_mode & 0o777 for path in made] == [0o700, 0o600, 0o700, 0o600]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"keep_unsure": Path(__file__)}, "is not a folder"),
        ({"keep_unsure": Path(__file__, "kept")}, "Not a directory"),
        ({"unsure_below": 90}, "from 0 to 1"),
        ({"unsure_below": float("nan")}, "from 0 to 1"),
        ({"keep_unsure_mib": 0}, "above 0"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(flags, cause):
    with pytest.raises(BplatError, match=cause):
        check_folder(Settings(**flags))
