"""Random kills and full disks lose nothing finished, and leave nothing unfinished looking done."""

from pathlib import Path

import pytest

from tests.support.forked import forked


def test_train_detect_split_and_export_under_seeded_faults(tmp_path):
    pytest.importorskip("onnxruntime")
    output = forked(Path(__file__).with_name("under_faults.py"), tmp_path, "0")
    for command in ("train", "detect", "split", "export"):
        for fault in ("SIGKILL", "SIGTERM", "full disk"):
            assert f"{command} was stopped by {fault}" in output
