"""The functions behind `keras.ops.math`, whose docstrings say what they do."""

from keras_tapeflow.src.ops.math.fourier import (
    extract_sequences,
    fft,
    fft2,
    ifft2,
    irfft,
    istft,
    rfft,
    stft,
    to_complex,
)
from keras_tapeflow.src.ops.math.ranking import in_top_k, top_k
from keras_tapeflow.src.ops.math.segments import segment_max, segment_min, segment_prod, segment_sum
from keras_tapeflow.src.ops.math.special import (
    cdist,
    erf,
    erfc,
    erfinv,
    gammainc,
    lgamma,
    logdet,
    logsumexp,
    rsqrt,
)

_get_complex_tensor_from_tuple = to_complex  # `keras.ops.polar` calls it by this name.
