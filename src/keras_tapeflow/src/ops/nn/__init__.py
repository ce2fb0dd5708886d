"""The functions behind `keras.ops.nn`, whose docstrings say what they do."""

from keras_tapeflow.src.ops.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_shrink,
    hard_sigmoid,
    hard_silu,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_shrink,
    softmax,
    softplus,
    softsign,
    sparse_plus,
    sparse_sigmoid,
    sparsemax,
    squareplus,
    tanh,
    tanh_shrink,
    threshold,
)
from keras_tapeflow.src.ops.nn.attention import dot_product_attention
from keras_tapeflow.src.ops.nn.convolution import (
    conv,
    conv_transpose,
    depthwise_conv,
    separable_conv,
)
from keras_tapeflow.src.ops.nn.ctc import ctc_decode, ctc_loss
from keras_tapeflow.src.ops.nn.encoding import multi_hot, one_hot
from keras_tapeflow.src.ops.nn.losses import (
    binary_crossentropy,
    categorical_crossentropy,
    psnr,
    sparse_categorical_crossentropy,
)
from keras_tapeflow.src.ops.nn.normalization import batch_normalization, moments
from keras_tapeflow.src.ops.nn.patches import depth_to_space, fold, space_to_depth, unfold
from keras_tapeflow.src.ops.nn.pooling import (
    adaptive_average_pool,
    adaptive_max_pool,
    average_pool,
    max_pool,
)
