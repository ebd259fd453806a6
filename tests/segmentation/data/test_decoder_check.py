"""A decoder that is broken or absent is not taken for a damaged file."""

import importlib
import io
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import WebPImagePlugin

from tests.segmentation.data.builders import codes, make_set, save
from tfrobust.audit import audit_dataset
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_file, decode_stream, decoder_check, exr, png
from tfrobust.segmentation.data.formats.registry import FORMATS
from tfrobust.segmentation.data.formats.stacks import StackCache

MANY = 10**6


def sample(name):
    return decoder_check._KNOWN_GOOD / f"sample{FORMATS[name].extensions[0]}"


def raising(error):
    def call(*_, **__):
        raise error

    return call


def refusal_of(content):
    with pytest.raises(BadFileError) as caught:
        decode_stream(io.BytesIO(content), MANY, None)
    return caught.value


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_has_a_control_that_shows_up_a_bug(name, monkeypatch):
    if name == "OpenEXR" and exr._tensorflow_io() is None:
        pytest.skip("tensorflow-io is not installed")
    assert decode_file(str(sample(name)), max_pixels=MANY).pixels.shape[:2] == (8, 8)
    decoder = importlib.import_module(f"tfrobust.segmentation.data.formats.{FORMATS[name].decoder}")
    monkeypatch.setattr(decoder_check, "STACKS", StackCache(0))
    monkeypatch.setattr(decoder, "check_size", raising(TypeError("planted")))
    with pytest.raises(TypeError, match="planted"):
        decode_file(str(sample(name)), max_pixels=MANY)


@pytest.mark.parametrize("error", [BadFileError("corrupt", "planted"), OSError("planted")])
def test_a_decoder_that_refuses_everything_blames_no_file(monkeypatch, error):
    monkeypatch.setattr(png, "decode", raising(error))
    with pytest.raises(RuntimeError, match="fails on a sound file too"):
        decode_file(str(sample("PNG")), max_pixels=MANY)


def test_an_error_that_one_file_alone_meets_is_its_fault_unless_a_name_is_unknown(monkeypatch):
    decode, errors = png.decode, [NameError("planted"), TypeError("planted")]
    monkeypatch.setattr(
        png,
        "decode",
        lambda file, limit, page: (
            raising(errors.pop())() if limit == MANY else decode(file, limit, page)
        ),
    )
    assert refusal_of(sample("PNG").read_bytes()).code == "corrupt"
    with pytest.raises(NameError):
        decode_file(str(sample("PNG")), max_pixels=MANY)


def without_simplejpeg(patch):
    patch.delitem(sys.modules, "tfrobust.segmentation.data.formats.jpeg", raising=False)
    patch.setitem(sys.modules, "simplejpeg", None)
    return sample("JPEG").read_bytes(), "pip install --force-reinstall simplejpeg"


def without_webp(patch):
    patch.setattr(WebPImagePlugin, "SUPPORTED", False)
    return sample("WebP").read_bytes(), "pip install --force-reinstall pillow"


def without_libpng(patch):
    patch.setattr(imagecodecs, "png_decode", raising(imagecodecs.DelayedImportError("png_decode")))
    return sample("PNG").read_bytes(), "imagecodecs"


def without_a_tiff_codec(_):
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros((8, 8), np.uint8))
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        tiff.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.THUNDERSCAN)
    return file.getvalue(), "THUNDERSCAN"


def without_a_dicom_plugin(patch, syntax=pydicom.uid.JPEG2000):
    patch.setattr(type(pydicom.pixels.get_decoder(pydicom.uid.JPEG2000)), "is_available", False)
    data, file = pydicom.dcmread(sample("DICOM")), io.BytesIO()
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = pydicom.encaps.encapsulate([b"pixels"])
    data.save_as(file)
    return file.getvalue(), syntax.name


def without_a_dicom_decoder(patch):
    return without_a_dicom_plugin(patch, pydicom.uid.MPEG2MPML)


@pytest.mark.parametrize(
    "without",
    [
        without_simplejpeg,
        without_webp,
        without_libpng,
        without_a_tiff_codec,
        without_a_dicom_plugin,
        without_a_dicom_decoder,
    ],
)
def test_a_codec_that_is_absent_is_named(monkeypatch, without):
    content, named = without(monkeypatch)
    refusal = refusal_of(content)
    assert refusal.code == "missing_decoder" and named in refusal.message


@pytest.mark.usefixtures("in_process")
def test_the_audit_has_one_finding_for_each_missing_decoder(tmp_path, monkeypatch):
    make_set(tmp_path, 10)
    for number, without in enumerate([without_webp, without_a_tiff_codec] * 2):
        save(tmp_path / f"images/0{number}.png", without(monkeypatch)[0])
    report = audit_dataset(tmp_path)
    assert (codes(report), report.usable) == ({"missing_decoder": 2}, 6)
