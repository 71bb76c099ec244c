"""The networks inside bijectors."""

from flows.nets.conv_net import ConvNet
from flows.nets.masked_mlp import MaskedMLP
from flows.nets.mlp import MLP
from flows.nets.transformer import Transformer
from flows.nets.vector_field import VectorField

__all__ = ["MLP", "ConvNet", "MaskedMLP", "Transformer", "VectorField"]
