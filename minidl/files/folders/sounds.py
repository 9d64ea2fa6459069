"""WAV and FLAC, through soundfile."""

import re
from typing import IO

import numpy as np
import soundfile

from minidl.files.folders.media import Header, Media, UnreadableError

_TYPES = {"PCM_24": "int32", "PCM_32": "int32", "FLOAT": "float32", "DOUBLE": "float64"}
_UNKNOWN_LENGTH = 0x7FFF0000  # programs that write to a pipe claim about 2 or 4 GB


class Sound(Media):
    def __init__(self, stream: IO[bytes]) -> None:
        try:
            self._file = file = soundfile.SoundFile(stream)
        except soundfile.LibsndfileError as error:
            raise UnreadableError(f"cannot be read as sound: {error.error_string.rstrip('.')}") from None
        # libsndfile reads what is there, and only notes what is not.
        cut = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
        if cut and int(cut[2]) < int(cut[1]) < _UNKNOWN_LENGTH:
            raise UnreadableError(f"is cut short: it has {int(cut[2]):,} of its {int(cut[1]):,} bytes of sound")
        if (claimed := re.search(r"from 'ds64' chunk of (\d+)", file.extra_info)) and file.frames < int(claimed[1]):
            raise UnreadableError(f"is cut short: it has {file.frames:,} of its {int(claimed[1]):,} samples")
        dtype = _TYPES.get(file.subtype, "int16" if file.subtype.startswith(("PCM", "ULAW", "ALAW")) else "float32")
        self.header = Header("sound", (file.channels, file.frames), np.dtype(dtype), file.channels < 3, file.samplerate)

    def stored(self) -> tuple[np.ndarray, None]:
        return self._file.read(dtype=self.header.dtype.name, always_2d=True).T, None
