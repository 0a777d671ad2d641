"""What `cmake --install` gives, after its prefix has been moved."""

import os
import shutil
import subprocess

import pytest
from conftest import RIDGE, ROOT, TOY

QUESTION = "Repeat this exactly:\nHello there"


def output_of(*command, **env):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | env).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", RIDGE.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libridge.so"))


def test_the_binary_answers(prefix):
    assert output_of(prefix / "bin" / "ridge", "run", TOY, QUESTION, "--temperature=0") == "Hello there\n"


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++"]])
def test_the_example_builds_through_pkg_config(library, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"no {compiler[0]}")
    flags = output_of("pkg-config", "--cflags", "--libs", "ridge", PKG_CONFIG_PATH=library.parent / "pkgconfig").split()
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    output_of(*compiler, *strict, ROOT / "examples" / "hello.c", "-o", tmp_path / "hello", *flags)
    assert output_of(tmp_path / "hello", TOY, QUESTION, LD_LIBRARY_PATH=library.parent) == "Hello there\n"


def test_the_library_exports_only_its_api(library):
    names = [line.split()[-1] for line in output_of("nm", "-D", "--defined-only", library).splitlines()]
    assert sorted(names) == ["ridge_cancel", "ridge_free", "ridge_generate", "ridge_load", "ridge_version"]


def test_both_look_for_the_cuda_module_in_the_library_folder(prefix, library):
    for path in (prefix / "bin" / "ridge", library):
        line = next(line for line in output_of("readelf", "-d", path).splitlines() if "PATH)" in line)
        folders = line.partition("[")[2].removesuffix("]").replace("$ORIGIN", str(path.parent)).split(":")
        assert str(library.parent) in map(os.path.normpath, folders)
        assert "" not in folders  # which would be the working folder
