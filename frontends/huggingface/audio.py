"""From a recording to the features that a model of speech takes."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import transformers

from meshloom.core.errors import ModelError
from meshloom.frontends.failures import reported


class Features:
    """The feature extractor in a model's folder. It must pad every recording to one length."""

    def __init__(self, folder: Path) -> None:
        with reported(f"cannot read the feature extractor in {folder}"):
            self._extractor: Any = transformers.AutoFeatureExtractor.from_pretrained(
                folder, trust_remote_code=False
            )
        if not hasattr(self._extractor, "n_samples"):
            raise ModelError("a model of speech is supported only if it hears a fixed length")

    def of(self, recording: object) -> npt.NDArray[np.float32]:
        """Of an audio file, or of one channel of floats at the model's rate."""
        rate, most = self._extractor.sampling_rate, self._extractor.n_samples
        if isinstance(recording, str | PathLike):
            samples = _read(fspath(recording), rate, most)
        elif (samples := np.asarray(recording)).ndim != 1 or samples.dtype.kind != "f":
            raise ModelError(f"a recording is a file, or a row of floats at {rate} Hz")
        _check_length("the recording", len(samples) / rate, most / rate)
        with reported("cannot extract the recording's features"):
            made = self._extractor(samples, sampling_rate=rate, return_tensors="np")
        return np.asarray(made["input_features"][0], np.float32)


def _read(name: str, rate: int, most: int) -> npt.NDArray[Any]:
    import soundfile
    from scipy.signal import resample_poly

    try:
        with Path(name).expanduser().open("rb") as stream, soundfile.SoundFile(stream) as file:
            _check_length(name, file.frames / file.samplerate, most / rate)
            samples, own = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None
    except soundfile.SoundFileError:
        raise ModelError(f"{name} is no WAV, FLAC, Ogg or MP3 file, or it is damaged") from None
    return np.asarray(resample_poly(samples, rate, own))


def _check_length(subject: str, seconds: float, most: float) -> None:
    if not 0 < seconds <= most:
        raise ModelError(
            f"{subject} is {seconds:g} s long, and the model hears more than 0 and at most "
            f"{most:g} s; cut a longer one into parts"
        )
