import pytest

from op_builder.accelerator import nvrtc
from tests.device.fake_gpu import FakeGpu, build_driver
from tests.support import HAS_STABLE_ABI, require


@pytest.fixture(autouse=True, scope="session")
def has_nvrtc():
    if not HAS_STABLE_ABI:
        pytest.skip("needs torch 2.10")
    require(nvrtc.locate(), "NVRTC")


@pytest.fixture(scope="session")
def fake_driver(has_nvrtc, tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def fake(fake_driver, monkeypatch, tmp_path_factory):
    return FakeGpu(fake_driver, monkeypatch, tmp_path_factory.mktemp("host"))


@pytest.fixture
def cuda(monkeypatch):
    """The real GPU, on a machine that seems to have no compiler."""
    monkeypatch.setenv("PATH", "/no/programs")
    monkeypatch.setenv("CXX", "/no/compiler")
    return "cuda"


@pytest.fixture(params=["faked", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("fake").device if request.param == "faked" else request.getfixturevalue("cuda")
