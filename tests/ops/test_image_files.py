"""Files, and images as users hold them: every kind, and every way to be damaged."""

import contextlib
import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image
from support import image_files
from support.comparisons import assert_close

import tapeflow as tf

LOSSLESS, LOSSY = image_files.lossless(), image_files.lossy()
FILES = {name: file for name, (file, _) in (LOSSLESS | LOSSY).items()}
Invalid = tf.errors.InvalidArgumentError


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_files_give_their_pixels_in_any_number_of_channels(name):
    file, pixels = LOSSLESS[name]
    white, has_alpha = np.iinfo(pixels.dtype).max, pixels.shape[-1] % 2 == 0
    assert_close(tf.io.decode_image(file, dtype=pixels.dtype), pixels)
    color = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., [0, 0, 0]]
    assert_close(tf.io.decode_image(file, 3, tf.float32), np.float32(color / white))
    alpha = np.array(tf.io.decode_image(file, 4, pixels.dtype))[..., 3]
    expected = pixels[..., -1].copy() if has_alpha else np.full_like(alpha, white)
    if name == "png with a clear color":
        expected[0, 0] = 0
    assert_close(alpha, expected)
    power = 2.2 if "gamma" in name else 1
    gray = ((color / white) ** power @ [[0.299], [0.587], [0.114]]) ** (1 / power)
    assert_close(tf.io.decode_image(file, 1, tf.float32), np.float32(gray), 0.02)


@pytest.mark.parametrize("name", LOSSY)
def test_jpeg_files_are_close_to_their_pixels(name):
    file, pixels = LOSSY[name]
    decoded = np.array(tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE"), int)
    assert decoded.shape == pixels.shape and np.abs(decoded - pixels).mean() < 2.5


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:2:2"])
def test_colors_are_interpolated_as_libjpeg_does_it(subsampling):
    # Blocks of one color, not quantized, are the same from the fast and the accurate transform.
    blocks = image_files.noise(3)[:3, :3].repeat(16, 0).repeat(16, 1)[:41, :38].copy()
    file = image_files.saved(blocks, "JPEG", subsampling=subsampling, quality=100)
    assert_close(tf.io.decode_jpeg(file), np.asarray(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_and_a_changed_one_raises_nothing_else(name):
    file, rng = FILES[name], np.random.default_rng(0)
    for length in [*rng.integers(len(file), size=8), len(file) - 2]:
        with pytest.raises(Invalid):
            tf.io.decode_image(file[:length])
    for position in rng.integers(min(len(file), 700), size=8):
        changed = file[:position] + bytes([file[position] ^ 0x55]) + file[position + 1 :]
        with contextlib.suppress(Invalid):
            decoded = tf.io.decode_image(changed)
            if "png" in name:  # It has checksums.
                assert_close(decoded, tf.io.decode_image(file))


def with_bytes(file, position, format, *values):
    changed = bytearray(file)
    struct.pack_into(format, changed, position, *values)
    return bytes(changed)


@pytest.mark.parametrize("side", [12000, 60000])
def test_an_absurd_size_is_refused_before_memory_is_taken(side, monkeypatch):
    def take_memory(*_):
        pytest.fail("the pixels were allocated")

    files = [
        image_files.png(image_files.noise(3), 2, 8, size=(side, side)),
        with_bytes(FILES["jpeg"], FILES["jpeg"].index(b"\xff\xc0") + 5, ">2H", side, side),
        with_bytes(FILES["bmp"], 18, "<2i", side, side),
        with_bytes(FILES["animated gif"], 6, "<2H", side, side),
    ]
    monkeypatch.setattr(Image.core, "new", take_memory)
    for file in files:
        with pytest.raises(Invalid, match="claims|too little data|cut short"):
            tf.io.decode_image(file)


def test_a_png_whose_rows_end_early_is_refused():
    with pytest.raises(Invalid, match="too little data"):
        tf.io.decode_png(image_files.png(image_files.noise(1), 0, 8, size=(26, 20)))


def test_a_cut_jpeg_can_be_recovered():
    file = image_files.saved(np.tile(image_files.waves(1), (4, 1, 1)), "JPEG")
    recovered = tf.io.decode_jpeg(file[:-100], try_recover_truncated=True).numpy()
    assert_close(recovered[:16], tf.io.decode_jpeg(file).numpy()[:16])
    assert recovered[-1, -1] == 128


def test_encoders_keep_their_options_and_batches():
    file = tf.io.encode_jpeg(image_files.waves(3), "rgb", 80, True, x_density=72, xmp_metadata="x")
    info = Image.open(io.BytesIO(file.numpy())).info
    assert (info["progressive"], info["dpi"], info["xmp"]) == (1, (72, 300), b"x")
    batch = np.stack([image_files.noise(3, 16), ~image_files.noise(3, 16)])
    for file, pixels in zip(tf.io.encode_png(batch).numpy(), batch, strict=True):
        assert_close(np.asarray(Image.open(io.BytesIO(file))), np.uint8(pixels >> 8))


def test_a_dataset_reads_and_resizes_files_of_every_kind(tmp_path):
    names = ["gif", "png with a palette", "bmp with a palette", "png with a clear palette"]
    for name in names:
        tf.io.write_file(tmp_path / "new" / name, FILES[name])

    def load(path):
        image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
        assert image.shape == [None, None, 3]
        return tf.image.resize(image, [38, 26], "nearest")

    dataset = tf.data.Dataset.list_files(str(tmp_path / "new" / "*")).map(load, 2).batch(4)
    assert dataset.element_spec.shape == [None, 38, 26, 3]
    assert_close(next(iter(dataset)), np.repeat([LOSSLESS[names[1]][1]] * 4, 2, 1))


def test_a_compiled_function_reads_and_writes_in_order_at_every_call(tmp_path):
    @tf.function
    def swap(path, text):
        before = tf.io.read_file(path)
        tf.io.write_file(path, text)
        return before, tf.io.read_file(path)

    (path := tmp_path / "é").write_bytes(b"a\0")
    for old, new in [(b"a\0", b"\xff\0\0"), (b"\xff\0\0", b"")]:
        assert [x.numpy() for x in swap(str(path), tf.constant(new))] == [old, new]


def test_errors_of_files_have_tensorflow_s_types(tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match="missing"):
        tf.io.read_file(tmp_path / "missing")
    with pytest.raises(tf.errors.FailedPreconditionError):
        tf.io.write_file(tmp_path, "text")
    with pytest.raises(Invalid, match="one string"):
        tf.io.write_file(tmp_path / "a", ["text"])
    assert list(tmp_path.iterdir()) == []


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"tapeflow\[image\]"):
        tf.io.decode_png(FILES["png of 1 bits"])
