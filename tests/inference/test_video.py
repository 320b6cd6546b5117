"""``mmext detect`` on videos."""

import json
import os
import signal
import struct
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

from mmext.apis import detect
from mmext.cli.main import main
from mmext.inference import video
from mmext.utils import UserError
from tests.inference.bright_shapes import BrightShapes, scene


def film(name, frames=12, fps=30000 / 1001, size=(160, 96)):
    """A patch that moves two pixels to the right in each frame."""
    suffix = Path(name).suffix.lower()
    codec = cv2.VideoWriter.fourcc(*("MJPG" if suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(f"film{suffix}", codec, fps, size)
    for index in range(frames):
        writer.write(scene(size, [(30 + 2 * (index % 50), 50, 30, 10, 0.5)]))
    writer.release()
    return Path(f"film{suffix}").rename(name)


def lines(path):
    head, *frames, end = map(json.loads, Path(path).read_text().splitlines())
    assert [frame["frame"] for frame in frames] == list(range(end["frames"]))
    return head, frames, end


def pictures(path):
    reader = video.VideoReader(Path(path))
    return reader.fps, [frame.pixels for frame in reader]


def written():
    return {str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["a.avi", "rtsp:船 %03d.MP4", "\udcff.mkv"])
def test_the_files(setup, name, capsys):
    stem = film(name).stem
    assert main(["detect", *setup(), name, "--out", "out", "--batch-size", "5"]) == 0
    assert "12 object(s) in 12 frame(s) of 1 video(s): 12 oil tank." in capsys.readouterr().out
    assert written() == {
        ".checksums-1",
        "detections.json",
        f"videos/{stem}.mp4",
        f"videos/{stem}.jsonl",
    }
    head, frames, end = lines(f"out/videos/{stem}.jsonl")
    assert (head["version"], head["path"], head["width"], head["height"]) == (1, name, 160, 96)
    assert end == {"frames": 12, "complete": True, "error": None}
    for index, frame in enumerate(frames):
        assert frame["time"] == pytest.approx(index / 29.97, abs=1e-3)
        assert frame["objects"][0]["box"][:2] == pytest.approx([30 + 2 * index, 50], abs=1)
    fps, drawn = pictures(f"out/videos/{stem}.mp4")
    assert (fps, len(drawn)) == (pytest.approx(29.97, abs=1e-3), 12)
    coloured = np.argwhere(np.ptp(drawn[-1][44:].astype(int), axis=2) > 60)
    assert np.median(coloured, axis=0) == pytest.approx([50 - 44, 52], abs=8)
    (listed,) = json.loads(Path("out/detections.json").read_text())["videos"]
    assert (listed["name"], listed["frames"]) == (stem, 12)


def test_beside_images_and_at_another_size(setup):
    scene((80, 60), path="a.png")
    result = detect(*setup(), ["a.png", film("a.mp4", 2)], out="out", picture_size=75)
    assert str(result).startswith("3 object(s) in 1 image(s) and 2 frame(s) of 1 video(s)")
    assert pictures("out/videos/a_mp4.mp4")[1][0].shape == (46, 76, 3)  # 75 x 45, padded.
    detect(*setup(), "a.mp4", out="none", picture_size=0)
    assert os.listdir("none/videos") == ["a.jsonl"]


def test_a_rotated_video_is_turned_upright(setup):
    data = film("a.mp4", 1).read_bytes()
    identity = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
    clockwise = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    before, _, after = data.rpartition(identity)  # The track's matrix follows the film's.
    Path("a.mp4").write_bytes(before + clockwise + after)
    assert detect(*setup(), "a.mp4", out="out").videos[0].size == (96, 160)
    (one,) = lines("out/videos/a.jsonl")[1][0]["objects"]
    assert one["box"][:2] == pytest.approx([96 - 50, 30], abs=1)
    assert pictures("out/videos/a.mp4")[1][0].shape == (160, 96, 3)


def test_damaged_videos_keep_their_other_frames(setup, capsys):
    os.truncate(film("cut.avi", 30), os.path.getsize("cut.avi") * 2 // 3)
    os.truncate(film("headless.mp4"), os.path.getsize("headless.mp4") // 2)
    data = film("hole.avi").read_bytes()
    start = data.index(b"\xff\xd8", len(data) * 2 // 3)
    stop = data.index(b"\xff\xd9", start)
    Path("hole.avi").write_bytes(data[:start] + bytes(stop - start) + data[stop:])
    assert main(["detect", *setup(), "cut.avi", "headless.mp4", "hole.avi", "--out", "out"]) == 1
    told = capsys.readouterr().err
    for words in "of 1.0 s, so it is cut off", "lost its index", "cannot be decoded", "3 input(s)":
        assert words in told
    assert 10 < lines("out/videos/cut.jsonl")[2]["frames"] < 25
    _, frames, end = lines("out/videos/hole.jsonl")
    assert (end["frames"], end["complete"]) == (11, False)
    assert frames[-1]["time"] == pytest.approx(11 / 29.97, abs=1e-3)
    assert not [name for name in written() if "headless" in name or "partial" in name]


def test_a_sound_that_goes_on_is_no_cut(setup):
    data = film("a.mkv", 60).read_bytes()
    at = data.index(b"\x44\x89\x88") + 3  # Duration, in milliseconds, is the longest track's.
    data = data[:at] + struct.pack(">d", 9000) + data[at + 8 :]
    Path("a.mkv").write_bytes(data)
    Path("cut.mkv").write_bytes(data[: len(data) // 2])
    Path("zeros.mkv").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    result = detect(*setup(), ["a.mkv", "cut.mkv", "zeros.mkv"], out="out", picture_size=0)
    assert ["cut off" in one.fault for one in result.videos] == [False, True, True]
    assert lines("out/videos/a.jsonl")[2] == {"frames": 60, "complete": True, "error": None}


def test_sigterm_keeps_the_frames_so_far_and_an_earlier_result(setup, monkeypatch):
    words = ["detect", *setup(), str(film("a.mp4")), "--out", "out", "--batch-size", "4"]
    assert main(words) == 0
    whole, files, forward = Path("out/videos/a.jsonl").read_text(), written(), BrightShapes.forward

    def twice(self, **batch):
        if len(self.batches) == 2:
            signal.raise_signal(signal.SIGTERM)
        return forward(self, **batch)

    with monkeypatch.context() as patch:
        patch.setattr(BrightShapes, "forward", twice)
        assert main(words) == 143
    end = lines("out/videos/interrupted/a.jsonl")[2]
    assert end == {"frames": 8, "complete": False, "error": "it was interrupted"}
    assert len(pictures("out/videos/interrupted/a.mp4")[1]) == 8
    assert Path("out/videos/a.jsonl").read_text() == whole
    assert (main(words), written()) == (0, files)


def test_a_video_that_lacks_frames_is_not_kept(setup, monkeypatch):
    monkeypatch.setattr(video, "_stored_frames", lambda path: 3)
    with pytest.raises(UserError, match="Cannot write in out: OpenCV failed"):
        detect(*setup(), film("a.mp4"), out="out")
    assert written() == {"detections.json"}


def test_what_is_refused(setup):
    Path("videos").mkdir()
    detect(*setup(), film("videos/a.mp4", 1), out="out")
    Path("out/videos/a.jsonl").write_text("mine")
    for source, options, words in [
        ("videos/a.mp4", {}, "Name a folder for it with out"),
        ("videos/a.mp4", {"out": "new", "format": "yolo"}, "Leave out --format"),
        ("videos/a.mp4", {"out": "."}, "results would be written to"),
        ("videos/a.mp4", {"out": "out"}, "edited or added"),
        ("videos", {"out": "new"}, "each video itself"),
    ]:
        with pytest.raises(UserError, match=words):
            detect(*setup(), source, **options)


def test_frames_are_not_held(setup, monkeypatch):
    monkeypatch.setattr("mmext.inference.pipeline._PROBE_SIDE", 100)
    size, frames = (640, 480), 30
    detect(*setup(), film("first.mp4", 1), out="out")  # Its imports are not to count.
    film("a.mp4", frames, size=size)
    tracemalloc.start()
    try:
        detect(*setup(), "a.mp4", out="out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size[0] * size[1] * 3 * frames / 3
