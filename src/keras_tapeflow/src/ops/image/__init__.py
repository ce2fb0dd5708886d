"""The functions behind `keras.ops.image`, whose docstrings say what they do."""

from keras_tapeflow.src.ops.image.colors import hsv_to_rgb, rgb_to_grayscale, rgb_to_hsv
from keras_tapeflow.src.ops.image.filters import gaussian_blur, sobel_edges
from keras_tapeflow.src.ops.image.sampling import map_coordinates
from keras_tapeflow.src.ops.image.scaling import resize, scale_and_translate
from keras_tapeflow.src.ops.image.warps import (
    affine_transform,
    compute_homography_matrix,
    elastic_transform,
    perspective_transform,
)
