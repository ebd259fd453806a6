"""The package works where it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY

pytestmark = pytest.mark.slow


def python(*arguments, status=0, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done.stdout


def install(requirement, target):
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", target, requirement)
    return {
        path.relative_to(target)
        for path in (target / "tfrobust").rglob("*")
        if path.suffix != ".pyc"
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what the package is built from."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        REPOSITORY / "tfrobust", folder / "tfrobust", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    shutil.copytree(REPOSITORY / "lite", folder / "lite")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Start"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def test_a_wheel_and_a_git_url_audit_train_predict_and_export(source, tmp_path):
    from_git = install(f"git+file://{source}", tmp_path / "git")
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    files = {
        path.relative_to(source) for path in (source / "tfrobust").rglob("*") if path.is_file()
    }
    assert files <= from_wheel == from_git

    shutil.copytree(REPOSITORY / "samples" / "nuclei", tmp_path / "data")
    (tmp_path / "tiny.toml").write_text(
        "filters = 2\ndepth = 1\ncrops_per_image = 1\ncrop_size = 32"
    )
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", "import tfrobust; print(tfrobust.__file__)", **options).startswith(
        str(tmp_path)
    )

    def tfrobust(*arguments, status=0):
        return python(tmp_path / "site" / "bin" / "tfrobust", *arguments, status=status, **options)

    assert "42 of 48" in tfrobust("audit", "data", "--html", "audit.html", status=1)
    assert "foreground" in tfrobust(
        "train", "data", "--out", "run", "--epochs=1", "--config=tiny.toml"
    )
    tfrobust("predict", "run", "data/images/nuclei_00.png", "--out", "masks", "--runtime=onnx")
    tfrobust("export", "run", "--out", "model.onnx")
    for name in ("audit.html", "run/report.html", "masks/nuclei_00.png", "model.onnx"):
        assert (tmp_path / name).stat().st_size > 0


def test_the_lite_install_is_small_and_audits_and_predicts(source, tmp_path):
    python("-m", "venv", tmp_path / "env")
    programs, image = tmp_path / "env/bin", REPOSITORY / "samples/nuclei/images/nuclei_00.png"
    subprocess.run([programs / "pip", "install", "--quiet", source / "lite"], check=True)
    files = [path for path in (tmp_path / "env/lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 600e6
    assert not any(
        path.parent.name in ("tensorflow", "keras") and path.parents[1].name == "site-packages"
        for path in files
    )

    def tfrobust(*words):
        return subprocess.run(
            [programs / "tfrobust", *words], capture_output=True, text=True, cwd=tmp_path
        )

    assert "42 of 48" in tfrobust("audit", image.parents[1], "--html", "audit.html").stdout
    bundle = REPOSITORY / "tests/released/version_2/run/bundle.zip"
    predicted = tfrobust("predict", bundle, image, "--out", "masks", "--overlay")
    assert predicted.returncode == 0, predicted.stderr
    assert all((tmp_path / name).stat().st_size for name in ("audit.html", "masks/nuclei_00.png"))
    refused = tfrobust("train", image.parents[1], "--out", "run")
    assert refused.returncode == 2 and "pip install" in refused.stderr, refused.stderr
