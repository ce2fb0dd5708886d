# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.image.augmentation import random_brightness as random_brightness
from tapeflow._src.ops.image.augmentation import random_contrast as random_contrast
from tapeflow._src.ops.image.augmentation import random_crop as random_crop
from tapeflow._src.ops.image.augmentation import random_flip_left_right as random_flip_left_right
from tapeflow._src.ops.image.augmentation import random_flip_up_down as random_flip_up_down
from tapeflow._src.ops.image.augmentation import random_hue as random_hue
from tapeflow._src.ops.image.augmentation import random_saturation as random_saturation
from tapeflow._src.ops.image.augmentation import stateless_random_brightness as stateless_random_brightness
from tapeflow._src.ops.image.augmentation import stateless_random_contrast as stateless_random_contrast
from tapeflow._src.ops.image.augmentation import stateless_random_crop as stateless_random_crop
from tapeflow._src.ops.image.augmentation import stateless_random_flip_left_right as stateless_random_flip_left_right
from tapeflow._src.ops.image.augmentation import stateless_random_flip_up_down as stateless_random_flip_up_down
from tapeflow._src.ops.image.color import adjust_brightness as adjust_brightness
from tapeflow._src.ops.image.color import adjust_contrast as adjust_contrast
from tapeflow._src.ops.image.color import adjust_hue as adjust_hue
from tapeflow._src.ops.image.color import adjust_saturation as adjust_saturation
from tapeflow._src.ops.image.color import convert_image_dtype as convert_image_dtype
from tapeflow._src.ops.image.color import grayscale_to_rgb as grayscale_to_rgb
from tapeflow._src.ops.image.color import hsv_to_rgb as hsv_to_rgb
from tapeflow._src.ops.image.color import per_image_standardization as per_image_standardization
from tapeflow._src.ops.image.color import rgb_to_grayscale as rgb_to_grayscale
from tapeflow._src.ops.image.color import rgb_to_hsv as rgb_to_hsv
from tapeflow._src.ops.image.geometry import central_crop as central_crop
from tapeflow._src.ops.image.geometry import crop_to_bounding_box as crop_to_bounding_box
from tapeflow._src.ops.image.geometry import extract_patches as extract_patches
from tapeflow._src.ops.image.geometry import flip_left_right as flip_left_right
from tapeflow._src.ops.image.geometry import flip_up_down as flip_up_down
from tapeflow._src.ops.image.geometry import pad_to_bounding_box as pad_to_bounding_box
from tapeflow._src.ops.image.geometry import resize_with_crop_or_pad as resize_with_crop_or_pad
from tapeflow._src.ops.image.geometry import rot90 as rot90
from tapeflow._src.ops.image.geometry import transpose as transpose
from tapeflow._src.ops.image.measures import image_gradients as image_gradients
from tapeflow._src.ops.image.measures import psnr as psnr
from tapeflow._src.ops.image.measures import sobel_edges as sobel_edges
from tapeflow._src.ops.image.measures import ssim as ssim
from tapeflow._src.ops.image.measures import total_variation as total_variation
from tapeflow._src.ops.image.resizing import ResizeMethod as ResizeMethod
from tapeflow._src.ops.image.resizing import resize as resize
from tapeflow._src.ops.image.resizing import resize_with_pad as resize_with_pad
from tapeflow._src.ops.io.images import decode_bmp as decode_bmp
from tapeflow._src.ops.io.images import decode_gif as decode_gif
from tapeflow._src.ops.io.images import decode_image as decode_image
from tapeflow._src.ops.io.images import decode_jpeg as decode_jpeg
from tapeflow._src.ops.io.images import decode_png as decode_png
from tapeflow._src.ops.io.images import encode_jpeg as encode_jpeg
from tapeflow._src.ops.io.images import encode_png as encode_png

__all__ = [
    "ResizeMethod",
    "adjust_brightness",
    "adjust_contrast",
    "adjust_hue",
    "adjust_saturation",
    "central_crop",
    "convert_image_dtype",
    "crop_to_bounding_box",
    "decode_bmp",
    "decode_gif",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "encode_jpeg",
    "encode_png",
    "extract_patches",
    "flip_left_right",
    "flip_up_down",
    "grayscale_to_rgb",
    "hsv_to_rgb",
    "image_gradients",
    "pad_to_bounding_box",
    "per_image_standardization",
    "psnr",
    "random_brightness",
    "random_contrast",
    "random_crop",
    "random_flip_left_right",
    "random_flip_up_down",
    "random_hue",
    "random_saturation",
    "resize",
    "resize_with_crop_or_pad",
    "resize_with_pad",
    "rgb_to_grayscale",
    "rgb_to_hsv",
    "rot90",
    "sobel_edges",
    "ssim",
    "stateless_random_brightness",
    "stateless_random_contrast",
    "stateless_random_crop",
    "stateless_random_flip_left_right",
    "stateless_random_flip_up_down",
    "total_variation",
    "transpose",
]
