"""Starting a GPU's plugin, on packages that are made up for the purpose."""

import importlib
import subprocess
import sys

import pytest

from tapeflow._src.backends.xla import devices, plugins

version = pytest.importorskip("jaxlib.version", reason="needs the xla extra").__version__


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds empty files to a folder of packages, in which alone plugins are then looked for."""

    def add(package, number, *files):
        metadata = tmp_path / f"{package.replace('-', '_')}-{number}.dist-info/METADATA"
        for path in (metadata, *(tmp_path / name for name in files)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        metadata.write_text(f"Name: {package}\nVersion: {number}\n")
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_files", lambda name, glob: list((tmp_path / name).glob(glob)))
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    return add


@pytest.mark.parametrize("odd", ["pjrt", "plugin"])
def test_a_plugin_of_another_version_is_named(install, odd):
    numbers = {"pjrt": version, "plugin": version, odd: "0.9.7"}
    install("jax-cuda13-pjrt", numbers["pjrt"], "jax_plugins/xla_cuda13/xla_cuda_plugin.so")
    install("jax-cuda13-plugin", numbers["plugin"])
    message = f"jax-cuda13-{odd} has version 0.9.7, but jaxlib has {version}.*pip install"
    with pytest.warns(RuntimeWarning, match=message):
        assert devices.discover("GPU") == []


def test_a_broken_plugin_is_named(install):
    install("jax-cuda11-pjrt", version, "jax_plugins/xla_cuda11/xla_cuda_plugin.so")
    with pytest.warns(RuntimeWarning, match="jax-cuda11-pjrt gives no GPU.*xla_cuda_plugin.so"):
        assert devices.discover("GPU") == []


def test_each_plugin_gets_the_files_of_its_own_cuda(install, tmp_path, monkeypatch):
    for n in (12, 13):
        install(f"jax-cuda{n}-pjrt", version, f"jax_plugins/xla_cuda{n}/xla_cuda_plugin.so")
    install("nvcc", "1", "nvidia/cu13/bin/ptxas", "nvidia/cuda_nvcc/bin/ptxas")
    install("cublas", "1", "nvidia/cu13/lib/libcublas.so.13", "nvidia/cublas/lib/libcublas.so.12")
    newer, older = plugins.installed()
    assert plugins.data_folder(newer) == str(tmp_path / "nvidia/cu13")
    assert plugins.data_folder(older) == str(tmp_path / "nvidia/cuda_nvcc")
    monkeypatch.setenv("CUDA_ROOT", "elsewhere")
    assert plugins.data_folder(newer) == "elsewhere"
    loaded = []
    monkeypatch.setattr(plugins.ctypes, "CDLL", loaded.append)
    plugins.load_libraries(older)
    assert loaded == [str(tmp_path / "nvidia/cublas/lib/libcublas.so.12")]


def test_the_memory_of_a_gpu_grows_up_to_a_share_that_users_may_set(monkeypatch):
    from tapeflow._src.backends.xla.pjrt import _client_options

    plugin = plugins.Plugin("cuda", "cuda13", None)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    assert _client_options(plugin).items() >= {("memory_fraction", 0.95), ("preallocate", False)}
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.4")
    assert _client_options(plugin)["memory_fraction"] == 0.4


def test_a_version_of_jaxlib_that_is_not_supported_is_named():
    code = """
import importlib, jaxlib.version, pytest
load = lambda: importlib.import_module("tapeflow._src.backends.xla.pjrt")
jaxlib.version.__version__ = "0.9.2"
with pytest.raises(ImportError, match="version 0.9.2.*0.10 to 0.12"):
    load()
jaxlib.version.__version__ = "0.13.0"
with pytest.warns(RuntimeWarning, match="version 0.13.0.*0.10 to 0.12"):
    load()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
