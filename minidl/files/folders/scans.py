"""NIfTI scans, through nibabel. A row's axes run to the right, the front and the top (RAS), however they are stored."""

import gzip
import math
from pathlib import Path
from typing import IO, Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from minidl.files.folders.media import Header, Media, UnreadableError

_MILLIMETRES = {1: 1000, 3: 0.001}  # by NIfTI's codes for metres and microns
_MOST_DEFLATED = 1032


class Scan(Media):
    def __init__(self, stream: IO[bytes]) -> None:
        is_zipped = stream.peek(2).startswith(b"\x1f\x8b")  # type: ignore[attr-defined]
        self._stream: Any = gzip.GzipFile(fileobj=stream) if is_zipped else stream
        start = self._stream.read(540)
        kinds = (nibabel.Nifti1Image, nibabel.Nifti2Image)
        kind: Any = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
        if kind is None:
            raise UnreadableError("is not a NIfTI scan: it is damaged, or of another format than its name says")
        self._stream.seek(0)
        self._image = image = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)
        self.most_values_per_byte = _MOST_DEFLATED if is_zipped else 1
        self._rank, dtype = min(3, image.ndim), image.get_data_dtype()
        affine = np.array(image.affine)
        if not (image.header["sform_code"] or image.header["qform_code"]):  # by the standard, then nothing is turned
            affine = np.diag([*image.header["pixdim"][1:4], 1.0])
        affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1)
        if not np.isfinite(affine).all() or np.isnan(turns := nibabel.io_orientation(affine)[: self._rank]).any():
            raise UnreadableError("has no usable orientation: the affine in its header is singular or not finite")
        self._order = np.argsort(turns[:, 0]).tolist()
        self._flipped = tuple(np.flatnonzero(turns[:, 1] < 0).tolist())
        channels = math.prod(image.shape[3:]) * len(dtype.names or [dtype])
        is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0) and dtype.kind in "iu"
        self.header = Header(
            "scan",
            (channels, *(image.shape[axis] for axis in self._order)),
            np.dtype(np.float32 if is_scaled else np.uint8 if dtype.names else dtype).newbyteorder("="),
            spacing=tuple(np.linalg.norm(affine[:3], axis=0)[self._order].tolist()),
            affine=affine,
        )

    def stored(self) -> tuple[np.ndarray, None]:
        values = np.asarray(self._image.dataobj, self.header.dtype if self.header.dtype.kind == "f" else None)
        self._stream.read(2**16)  # at the end, gzip checks its sum
        values = structured_to_unstructured(values) if values.dtype.names else values
        values = np.flip(values.reshape(*values.shape[: self._rank], -1, order="F"), self._flipped)
        return values.transpose(self._rank, *self._order).astype(self.header.dtype, copy=False), None

    def write_mask(self, path: Path, values: np.ndarray, zipped: bool) -> None:
        """A row, stored as this scan is and with its geometry."""
        values = np.flip(values.transpose(*np.argsort(self._order) + 1, 0), self._flipped)
        values = values[..., 0] if values.shape[-1] == 1 else values.reshape(*(*values.shape[:-1], 1)[:3], -1)
        header = self._image.header.copy()
        header.set_data_dtype(values.dtype)
        header.set_intent("none")
        header.extensions.clear()
        header["cal_min"] = header["cal_max"] = 0
        content = type(self._image)(values, None, header).to_bytes()  # with no affine, both of the header's stay
        path.write_bytes(gzip.compress(content, 3, mtime=0) if zipped else content)


def misfit(scan: Header, mask: Header) -> str | None:
    """Why the mask does not lie over the scan, voxel for voxel."""
    affines: Any = scan.affine, mask.affine
    ours, theirs = ("".join(filter(None, nibabel.aff2axcodes(each))) for each in affines)
    if ours != theirs:
        return f"has another orientation, {theirs} against {ours}"
    if scan.shape[1:] != mask.shape[1:]:
        return None
    rank = len(scan.shape) - 1
    sizes = np.take(scan.shape[1:], np.argsort(np.argsort(nibabel.io_orientation(affines[0])[:rank, 0])))
    corners = np.indices((2,) * rank).reshape(rank, -1) * sizes[:, None]
    apart = affines[0] - affines[1]
    distance = np.linalg.norm(apart[:3, :rank] @ corners + apart[:3, 3:], axis=0).max()
    if distance > min(scan.spacing or ()) / 2:
        return f"lies up to {distance:.3g} mm away, by another spacing, origin or orientation in its header"
    return None
