"""The file formats that are read: their extensions, and how their content begins."""

from __future__ import annotations

HEAD_SIZE = 256

EXTENSIONS = {
    "PNG": (".png", ".apng"),
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "TIFF": (".tif", ".tiff", ".btf", ".gtiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "WebP": (".webp",),
    "NumPy": (".npy",),
    "DICOM": (".dcm", ".dicom"),
    "OpenEXR": (".exr",),
}
FORMAT_OF_EXTENSION = {ending: name for name, endings in EXTENSIONS.items() for ending in endings}

_SIGNATURES = {
    "PNG": (b"\x89PNG\r\n\x1a\n",),
    "JPEG": (b"\xff\xd8\xff",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "GIF": (b"GIF87a", b"GIF89a"),
    "NumPy": (b"\x93NUMPY",),
    "OpenEXR": (b"v/1\x01",),
}
_BMP_HEADER_SIZES = (12, 40, 52, 56, 64, 108, 124)


def identify(head: bytes) -> str | None:
    """Returns the format of a file that begins with `head`, if it is one that is read."""
    if head[128:132] == b"DICM":
        return "DICOM"
    for name, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return name
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WebP"
    if head.startswith(b"BM") and int.from_bytes(head[14:18], "little") in _BMP_HEADER_SIZES:
        return "BMP"
    return None


def diagnose(head: bytes) -> tuple[str, str]:
    """Returns the fault code and message for content that `identify` does not know."""
    if not head:
        return "empty", "the file has zero bytes"
    if head.startswith(b"version https://git-lfs"):
        return "lfs_pointer", "this is a Git LFS pointer, not the file that it stands for"
    if any(each.startswith(head) for signatures in _SIGNATURES.values() for each in signatures):
        return "truncated", "the file ends inside its signature"
    if head[1:4] == b"PNG" or head[12:16] == b"IHDR":
        return "corrupt", "the PNG signature is damaged, as by a transfer in text mode"
    if not head.strip(b"\0"):
        return "not_an_image", "the file begins with nothing but zeros"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "not_an_image", "this is an HTML page, as a failed download leaves"
    if head.isascii() and b"\0" not in head:
        return "not_an_image", "this is text"
    return "not_an_image", f"the content is none of {', '.join(EXTENSIONS)}"
