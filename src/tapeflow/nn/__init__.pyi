# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.nn import experimental as experimental
from tapeflow._src.ops.array.sorting import in_top_k as in_top_k
from tapeflow._src.ops.array.sorting import top_k as top_k
from tapeflow._src.ops.math.arithmetic import sigmoid as sigmoid
from tapeflow._src.ops.math.arithmetic import tanh as tanh
from tapeflow._src.ops.math.clipping import l2_normalize as l2_normalize
from tapeflow._src.ops.math.reductions import zero_fraction as zero_fraction
from tapeflow._src.ops.math.special import softplus as softplus
from tapeflow._src.ops.math.special import softsign as softsign
from tapeflow._src.ops.nn.activations import bias_add as bias_add
from tapeflow._src.ops.nn.activations import crelu as crelu
from tapeflow._src.ops.nn.activations import dropout as dropout
from tapeflow._src.ops.nn.activations import elu as elu
from tapeflow._src.ops.nn.activations import gelu as gelu
from tapeflow._src.ops.nn.activations import leaky_relu as leaky_relu
from tapeflow._src.ops.nn.activations import log_softmax as log_softmax
from tapeflow._src.ops.nn.activations import relu as relu
from tapeflow._src.ops.nn.activations import relu6 as relu6
from tapeflow._src.ops.nn.activations import selu as selu
from tapeflow._src.ops.nn.activations import silu as silu
from tapeflow._src.ops.nn.activations import softmax as softmax
from tapeflow._src.ops.nn.activations import silu as swish
from tapeflow._src.ops.nn.blocks import depth_to_space as depth_to_space
from tapeflow._src.ops.nn.blocks import space_to_depth as space_to_depth
from tapeflow._src.ops.nn.convolution import atrous_conv2d as atrous_conv2d
from tapeflow._src.ops.nn.convolution import conv1d as conv1d
from tapeflow._src.ops.nn.convolution import conv1d_transpose as conv1d_transpose
from tapeflow._src.ops.nn.convolution import conv2d as conv2d
from tapeflow._src.ops.nn.convolution import conv2d_transpose as conv2d_transpose
from tapeflow._src.ops.nn.convolution import conv3d as conv3d
from tapeflow._src.ops.nn.convolution import conv3d_transpose as conv3d_transpose
from tapeflow._src.ops.nn.convolution import conv_transpose as conv_transpose
from tapeflow._src.ops.nn.convolution import convolution as convolution
from tapeflow._src.ops.nn.convolution import depthwise_conv2d as depthwise_conv2d
from tapeflow._src.ops.nn.convolution import separable_conv2d as separable_conv2d
from tapeflow._src.ops.nn.embedding import embedding_lookup as embedding_lookup
from tapeflow._src.ops.nn.losses import l2_loss as l2_loss
from tapeflow._src.ops.nn.losses import log_poisson_loss as log_poisson_loss
from tapeflow._src.ops.nn.losses import sigmoid_cross_entropy_with_logits as sigmoid_cross_entropy_with_logits
from tapeflow._src.ops.nn.losses import softmax_cross_entropy_with_logits as softmax_cross_entropy_with_logits
from tapeflow._src.ops.nn.losses import sparse_softmax_cross_entropy_with_logits as sparse_softmax_cross_entropy_with_logits
from tapeflow._src.ops.nn.losses import weighted_cross_entropy_with_logits as weighted_cross_entropy_with_logits
from tapeflow._src.ops.nn.normalization import batch_normalization as batch_normalization
from tapeflow._src.ops.nn.normalization import local_response_normalization as local_response_normalization
from tapeflow._src.ops.nn.normalization import moments as moments
from tapeflow._src.ops.nn.normalization import local_response_normalization as lrn
from tapeflow._src.ops.nn.pooling import avg_pool as avg_pool
from tapeflow._src.ops.nn.pooling import avg_pool1d as avg_pool1d
from tapeflow._src.ops.nn.pooling import avg_pool2d as avg_pool2d
from tapeflow._src.ops.nn.pooling import avg_pool3d as avg_pool3d
from tapeflow._src.ops.nn.pooling import max_pool as max_pool
from tapeflow._src.ops.nn.pooling import max_pool1d as max_pool1d
from tapeflow._src.ops.nn.pooling import max_pool2d as max_pool2d
from tapeflow._src.ops.nn.pooling import max_pool3d as max_pool3d
from tapeflow._src.ops.nn.pooling import pool as pool
from tapeflow._src.ops.signal.ctc import ctc_loss as ctc_loss
from tapeflow._src.ops.ragged.bags import embedding_lookup_sparse as embedding_lookup_sparse
from tapeflow._src.ops.ragged.bags import safe_embedding_lookup_sparse as safe_embedding_lookup_sparse

__all__ = [
    "atrous_conv2d",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_normalization",
    "bias_add",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "conv_transpose",
    "convolution",
    "crelu",
    "ctc_loss",
    "depth_to_space",
    "depthwise_conv2d",
    "dropout",
    "elu",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "experimental",
    "gelu",
    "in_top_k",
    "l2_loss",
    "l2_normalize",
    "leaky_relu",
    "local_response_normalization",
    "log_poisson_loss",
    "log_softmax",
    "lrn",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "moments",
    "pool",
    "relu",
    "relu6",
    "safe_embedding_lookup_sparse",
    "selu",
    "separable_conv2d",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "silu",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softplus",
    "softsign",
    "space_to_depth",
    "sparse_softmax_cross_entropy_with_logits",
    "swish",
    "tanh",
    "top_k",
    "weighted_cross_entropy_with_logits",
    "zero_fraction",
]
