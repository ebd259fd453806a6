"""The file formats that are read: their extensions, and how their content begins."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from typing import NamedTuple

HEAD_SIZE = 1024
GZIP = b"\x1f\x8b"


class FileFormat(NamedTuple):
    """The module that decodes a format, the pattern of its first bytes, and its extensions."""

    decoder: str
    signature: bytes
    extensions: tuple[str, ...]


FORMATS = {
    "DICOM": FileFormat("dicom", rb".{128}DICM", (".dcm", ".dicom")),
    "PNG": FileFormat("png", rb"\x89PNG\r\n\x1a\n", (".png", ".apng")),
    "JPEG": FileFormat("jpeg", rb"\xff\xd8\xff", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")),
    "TIFF": FileFormat("tiff", rb"II[*+]\0|MM\0[*+]", (".tif", ".tiff", ".btf", ".gtiff")),
    "BMP": FileFormat("pillow", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", (".bmp",)),
    "GIF": FileFormat("pillow", rb"GIF8[79]a", (".gif",)),
    "WebP": FileFormat("pillow", rb"RIFF.{4}WEBP", (".webp",)),
    "NumPy": FileFormat("npy", rb"\x93NUMPY", (".npy",)),
    "OpenEXR": FileFormat("exr", rb"v/1\x01", (".exr",)),
    "NIfTI": FileFormat("nifti", rb"(?:.{344}n\+1|.{4}n\+2)\0", (".nii", ".nii.gz")),
    "NRRD": FileFormat("itk", rb"NRRD000\d", (".nrrd", ".nhdr")),
    "MetaImage": FileFormat("itk", rb"(?:ObjectType|NDims) ?= ?\w", (".mha", ".mhd")),
}
VOLUME_FORMATS = ("NIfTI", "NRRD", "MetaImage")
FORMAT_OF_EXTENSION = {end: name for name, each in FORMATS.items() for end in each.extensions}
_ANY_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), each.signature) for name, each in FORMATS.items()),
    re.S,
)
_BEGINNINGS = (b"\x89PNG\r\n\x1a", b"\xff\xd8", b"II*", b"MM\0", b"GIF87", b"GIF89", b"\x93NUMP")


def identify(head: bytes) -> str | None:
    """Returns the format of a file that begins with `head`, if it is one that is read."""
    if head.startswith(GZIP):  # Only volumes come compressed as a whole.
        with contextlib.suppress(zlib.error):
            inner = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, 348)
            return "NIfTI" if re.match(FORMATS["NIfTI"].signature, inner, re.S) else None
    found = _ANY_SIGNATURE.match(head)
    return found.lastgroup if found else None


def extension_of(name: str) -> str:
    """Returns a file's extension in lower case. That of `a.nii.gz` has both its parts."""
    extension = os.path.splitext(name)[1].lower()
    return ".nii.gz" if extension == ".gz" and name[-7:].lower() == ".nii.gz" else extension


def is_volume(path: str) -> bool:
    """Returns whether a path is that of a medical volume, or of a folder of DICOM slices."""
    name = FORMAT_OF_EXTENSION.get(extension_of(path))
    return name in VOLUME_FORMATS if name else os.path.isdir(path)


def diagnose(head: bytes) -> tuple[str, str]:
    """Returns the fault code and message for content that `identify` does not know."""
    if not head:
        return "empty", "the file has zero bytes"
    if head.startswith(b"version https://git-lfs"):
        return "lfs_pointer", "this is a Git LFS pointer, not the file that it stands for"
    if any(each.startswith(head) for each in _BEGINNINGS):
        return "truncated", "the file ends inside its signature"
    if head.startswith(GZIP) and len(head) < HEAD_SIZE:
        return "truncated", "the compressed file ends before any image begins"
    if head[1:4] == b"PNG" or head[12:16] == b"IHDR":
        return "corrupt", "the PNG signature is damaged, as by a transfer in text mode"
    if not head.strip(b"\0"):
        return "not_an_image", "the file begins with nothing but zeros"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "not_an_image", "this is an HTML page, as a failed download leaves"
    if head.isascii() and b"\0" not in head:
        return "not_an_image", "this is text"
    return "not_an_image", f"the content is none of {', '.join(FORMATS)}"
