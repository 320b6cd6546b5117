import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from mmext import models
from mmext.models import Pretrained
from mmext.utils import UserError

# isort: split
from mmcv.cnn import ConvModule
from mmdet.models import ResNet
from mmengine.model import Sequential


def resnet(checkpoint=None, base_channels=4, depth=18, **options):
    init_cfg = checkpoint and dict(type="mmext.Pretrained", checkpoint=checkpoint, **options)
    model = ResNet(depth, base_channels=base_channels, init_cfg=init_cfg)
    model.init_weights()
    return model


@pytest.fixture
def state():
    return {key: (value + 1).contiguous() for key, value in resnet().state_dict().items()}


@pytest.fixture
def path(state, tmp_path):
    save_file({**state, "fc.weight": torch.zeros(2, 2)}, tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


def test_a_local_file(state, path):
    torch.testing.assert_close(dict(resnet(path).state_dict()), state)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("hf://timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", "model.safetensors", None)),
        ("hf://me/net@refs/pr/1", ("me/net", "model.safetensors", "refs/pr/1")),
        ("hf://me/net@refs/pr/12/a/w.safetensors", ("me/net", "a/w.safetensors", "refs/pr/12")),
        ("hf://me/net@new%2Fhead", ("me/net", "model.safetensors", "new/head")),
        ("hf://me/net@v2/small/w.safetensors", ("me/net", "small/w.safetensors", "v2")),
    ],
)
def test_a_name_on_the_hub(state, path, monkeypatch, name, wanted):
    def download(repo, file, revision):
        assert (repo, file, revision) == wanted
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    torch.testing.assert_close(dict(resnet(name).state_dict()), state)


def test_a_failed_download_names_cause_and_remedy(monkeypatch):
    def download(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"me/net.*no route.*init_cfg\.checkpoint"):
        resnet("hf://me/net")


def test_other_names_are_refused_until_the_prefix_is_given(state, path):
    save_file({f"backbone.{key}": value for key, value in state.items()}, path)
    with pytest.raises(UserError, match=r"lacks 100 of 100.*init_cfg\.prefix"):
        resnet(path)
    torch.testing.assert_close(dict(resnet(path, prefix="backbone").state_dict()), state)


def test_other_shapes_are_refused(path):
    with pytest.raises(UserError, match=r"conv1.weight' is \[4, 3, 7, 7\], not \[8, 3, 7, 7\]"):
        resnet(path, base_channels=8)


def test_children_that_initialise_themselves_keep_what_was_loaded(path):
    save_file({"0.conv.weight": torch.ones(2, 2, 1, 1), "0.conv.bias": torch.ones(2)}, path)
    model = Sequential(ConvModule(2, 2, 1), init_cfg=dict(type=Pretrained, checkpoint=path))
    model.init_weights()
    assert (model[0].conv.weight == 1).all()


def test_bad_names_and_files(tmp_path):
    torch.save({}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="cannot be read as a safetensors file"):
        resnet(str(tmp_path / "model.pth"))
    with pytest.raises(UserError, match="no file"):
        resnet(str(tmp_path / "absent.safetensors"))
    with pytest.raises(UserError, match="OWNER/NAME"):
        resnet("hf://resnet18")


@pytest.mark.parametrize("kind", ["mmext.Pretrained", "Pretrained"])
def test_the_first_layer_is_widened_for_more_bands(state, path, tmp_path, kind):
    torch.save(state, tmp_path / "model.pth")
    file = path if kind == "mmext.Pretrained" else str(tmp_path / "model.pth")
    backbone = ResNet if kind == "mmext.Pretrained" else models.ResNet
    wide = backbone(18, 5, base_channels=4, init_cfg=dict(type=kind, checkpoint=file))
    wide.init_weights()
    grey = torch.rand(1, 1, 16, 16)
    expected = resnet(path).conv1(grey.expand(1, 3, 16, 16))
    torch.testing.assert_close(wide.conv1(grey.expand(1, 5, 16, 16)), expected)
    torch.testing.assert_close(wide.conv1.weight[:, :3], state["conv1.weight"] * 0.6)
    with pytest.raises(RuntimeError, match=r"size mismatch for conv1\.weight"):
        wide.load_state_dict(state)
