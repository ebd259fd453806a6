"""Audits CamVid's images and masks, against cleanvision on the images alone.

Both run as fresh processes, so their start-up counts.
"""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.timing import compare, real_data

_PEER = "import sys, cleanvision; cleanvision.Imagelab(data_path=sys.argv[1]).find_issues()"


def lay_out(camvid: Path, root: Path, extension: str) -> None:
    """Copies CamVid with all its images below one folder, which is what the peer takes."""
    for split in ("train", "val"):
        shutil.copytree(camvid / f"{split}annot", root / "masks" / split)
        folder = root / "images" / split
        folder.mkdir(parents=True)
        for path in (camvid / split).iterdir():
            if path.suffix == extension:
                shutil.copy(path, folder)
            else:
                with Image.open(path) as image:
                    image.save(folder / path.with_suffix(extension).name)
    shutil.copy(camvid / "class_names.txt", root)


def measure(root: Path, name: str, rounds: int) -> None:
    def run(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    compare(
        lambda: run("-m", "tfrobust", "audit", root),
        lambda: run("-c", _PEER, root / "images"),
        rounds=rounds,
    ).report(f"audit of CamVid as {name}, against cleanvision")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    camvid = real_data("camvid")
    if importlib.util.find_spec("cleanvision") is None:
        print("skipped: cleanvision is absent. Install the extra: pip install 'tfrobust[bench]'.")
        return
    for name, extension in (("JPEG", ".jpg"), ("PNG", ".png")):
        with tempfile.TemporaryDirectory() as folder:
            lay_out(camvid, Path(folder), extension)
            measure(Path(folder), name, rounds)


if __name__ == "__main__":
    main()
