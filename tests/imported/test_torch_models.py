"""The models that people have, against PyTorch. Images are small, and so are the largest models."""

import pytest

import minidl as md

torch = pytest.importorskip("torch")

from benchmarks import zoo  # noqa: E402
from tests.imported.against_torch import assert_close, check, predicting  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def shallow_resnet():
    resnet = zoo.library("torchvision.models.resnet")
    return resnet.ResNet(resnet.BasicBlock, (2, 1, 1, 1), num_classes=5)


SMALLER = {
    "resnet18": shallow_resnet,
    "densenet121": lambda: zoo.library("torchvision.models").DenseNet(8, (2, 3, 2), 16, num_classes=5),
    "efficientnet": zoo.timm("test_efficientnet"),
    "convnext": zoo.timm("test_convnext"),
    "vit": zoo.timm("test_vit", img_size=48),
}


def small(name):
    """What makes the model, and the shape of a row."""
    entry = zoo.MODELS[name]
    row = (3, 48, 48) if entry.row == zoo.IMAGE else (1, 8, 8, 8) if name == "unet" else entry.row
    return SMALLER.get(name, entry.make), row


def made(make):
    torch.manual_seed(0)
    try:
        return make()
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")


@pytest.mark.parametrize("name", zoo.MODELS)
def test_predicts_and_trains_as_pytorch_does(name):
    make, row = small(name)
    check(made(make), torch.randn(12, *row), rate=1e-3, tolerance=1e-3)


def test_pretrained_resnet_gives_timms_outputs_at_any_size():
    module = made(lambda: zoo.library("timm").create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)).eval()
    x = torch.randn(2, 3, 224, 224)
    net = predicting(md.from_torch(module, x), x, backend="cpu")
    for images in (x, torch.randn(3, 3, 32, 50)):
        assert_close(net.predict(images.numpy()), module(images))
