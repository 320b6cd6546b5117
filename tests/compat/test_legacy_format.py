import io
import os
import zipfile

import pytest
import torch
from mmengine.runner import CheckpointLoader

from mmext.compat.mmengine_patches.defaults import patch_mmengine
from mmext.compat.safe_load.legacy_format import legacy_files_repacked
from mmext.engine.checkpoint.files import load_checkpoint
from mmext.utils import UserError

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


def save_old(contents, file):
    torch.save(contents, file, _use_new_zipfile_serialization=False)


@pytest.fixture
def zip_only(monkeypatch):
    """Any torch then refuses what 2.16 does."""
    load = torch.load

    def strict(file, *args, **kwargs):
        assert zipfile.is_zipfile(file)
        if isinstance(file, io.BytesIO):
            file.seek(0)
        return load(file, *args, **kwargs)

    monkeypatch.setattr(torch, "load", strict)


@pytest.mark.parametrize("by_mmext", [True, False])
def test_every_kind_of_tensor_comes_back(tmp_path, zip_only, by_mmext):
    whole = torch.arange(12.0).view(3, 4)
    weights = {name: whole.to(getattr(torch, name), copy=True) for name in DTYPES.split()}
    weights |= {"whole": whole, "part": whole.T[1:], "empty": torch.zeros(0, 5)}
    # Enough for pickle's memo to need long indices.
    weights |= {f"layer{i}": torch.nn.Parameter(torch.tensor(i / 2)) for i in range(100)}
    save_old({"state_dict": weights, "meta": {"none": None}}, tmp_path / "a.pth")
    patch_mmengine()
    load = load_checkpoint if by_mmext else CheckpointLoader.load_checkpoint

    loaded = load(str(tmp_path / "a.pth"))
    assert loaded["meta"] == {"none": None}
    torch.testing.assert_close(loaded["state_dict"], weights, rtol=0, atol=0)
    loaded["state_dict"]["whole"].zero_()
    assert not loaded["state_dict"]["part"].any()


@pytest.mark.parametrize("save", [save_old, torch.save])
def test_an_open_file_is_read_too(save, zip_only):
    save(torch.ones(2), file := io.BytesIO())
    file.seek(0)
    with legacy_files_repacked():
        assert torch.load(file, weights_only=True).tolist() == [1, 1]


def test_an_old_file_runs_no_code(tmp_path):
    save_old({"meta": os.mkdir}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"Python object \(\w+\.mkdir\)"):
        load_checkpoint(str(tmp_path / "a.pth"))


@pytest.mark.parametrize("length", [20, 200, -1])
def test_a_file_that_is_cut_short_gets_a_message(tmp_path, length):
    path = tmp_path / "a.pth"
    save_old({"weight": torch.ones(9)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="Cannot read the checkpoint"):
        load_checkpoint(str(path))
