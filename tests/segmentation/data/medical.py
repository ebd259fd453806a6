"""Writes DICOM and OpenEXR files byte by byte."""

import struct

import numpy as np


def dicom_bytes(pixels, *, implicit=False, rescale=None, photometric=None):
    """Returns frames x height x width x samples as an uncompressed DICOM file."""

    def element(group, number, form, value, explicit=not implicit):
        if isinstance(value, int):
            value = struct.pack("<H", value)
        value += (b"\0" if form in (b"UI", b"OW") else b" ") * (len(value) % 2)
        tag = struct.pack("<HH", group, number)
        if not explicit:
            return tag + struct.pack("<I", len(value)) + value
        size = struct.pack("<xxI" if form == b"OW" else "<H", len(value))
        return tag + form + size + value

    frames, height, width, samples = pixels.shape
    bits = pixels.itemsize * 8
    syntax = b"1.2.840.10008.1.2" + (b"" if implicit else b".1")
    meta = element(2, 0x10, b"UI", syntax, explicit=True)
    parts = [
        bytes(128) + b"DICM",
        element(2, 0, b"UL", struct.pack("<I", len(meta)), explicit=True) + meta,
        element(0x28, 2, b"US", samples),
        element(0x28, 4, b"CS", photometric or (b"RGB" if samples == 3 else b"MONOCHROME2")),
        element(0x28, 6, b"US", 0),
        element(0x28, 8, b"IS", b"%d" % frames),
        element(0x28, 0x10, b"US", height),
        element(0x28, 0x11, b"US", width),
        element(0x28, 0x100, b"US", bits),
        element(0x28, 0x101, b"US", bits),
        element(0x28, 0x102, b"US", bits - 1),
        element(0x28, 0x103, b"US", int(pixels.dtype.kind == "i")),
    ]
    if rescale:
        parts += [element(0x28, 0x1052 + i, b"DS", b"%g" % n) for i, n in enumerate(rescale)]
    return b"".join([*parts, element(0x7FE0, 0x10, b"OW", pixels.tobytes())])


def exr_bytes(pixels, names="RGB"):
    """Returns height x width x channels of float16 or float32 as an uncompressed OpenEXR file."""

    def attribute(name, kind, value):
        return name + b"\0" + kind + b"\0" + struct.pack("<I", len(value)) + value

    height, width, _ = pixels.shape
    description = struct.pack("<4i", 1 if pixels.dtype == np.float16 else 2, 0, 1, 1)
    listing = b"".join(name.encode() + b"\0" + description for name in sorted(names)) + b"\0"
    window = struct.pack("<4i", 0, 0, width - 1, height - 1)
    header = b"".join(
        [
            b"v/1\x01\x02\0\0\0",
            attribute(b"channels", b"chlist", listing),
            attribute(b"compression", b"compression", b"\0"),
            attribute(b"dataWindow", b"box2i", window),
            attribute(b"displayWindow", b"box2i", window),
            attribute(b"lineOrder", b"lineOrder", b"\0"),
            attribute(b"pixelAspectRatio", b"float", struct.pack("<f", 1)),
            attribute(b"screenWindowCenter", b"v2f", bytes(8)),
            attribute(b"screenWindowWidth", b"float", struct.pack("<f", 1)),
            b"\0",
        ]
    )
    order = [names.index(name) for name in sorted(names)]
    rows = [row[:, order].T.tobytes() for row in pixels]
    lines = [struct.pack("<iI", y, len(row)) + row for y, row in enumerate(rows)]
    offsets = [len(header) + 8 * height + y * len(lines[0]) for y in range(height)]
    return header + struct.pack(f"<{height}Q", *offsets) + b"".join(lines)
