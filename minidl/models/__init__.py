"""Well-known nets as blocks. Each takes `output_dim` and gives scores, for a loss to follow."""

from minidl.models.baselines import FCN, MLP
from minidl.models.eegnet import EEGNet
from minidl.models.inception import InceptionTime
from minidl.models.resnet import ResNet
from minidl.models.rocket import MiniRocket
from minidl.models.tcn import TCN
from minidl.models.unet import UNet

__all__ = ["FCN", "MLP", "TCN", "EEGNet", "InceptionTime", "MiniRocket", "ResNet", "UNet"]
