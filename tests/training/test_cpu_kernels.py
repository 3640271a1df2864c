import pytest
import torch

from torchtitan_packing.training.cpu_kernels import fast_on_cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs torch with MKL")


@pytest.fixture(autouse=True)
def amd(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")


def product_and_gradients(left, right):
    left = left.detach().requires_grad_()
    right = right.detach().requires_grad_()
    product = left @ right
    product.square().sum().backward()
    return product, left.grad, right.grad


def uses_onednn(left, right):
    with torch.profiler.profile(acc_events=True) as profile:
        left @ right
    return any(event.name.startswith("mkldnn::") for event in profile.events())


LAYOUTS = {
    "plain": lambda x: x[:520, :530].contiguous(),
    "transposed": lambda x: x[:530, :520].contiguous().T,
    "sliced": lambda x: x[3:523, 7:537],
    "strided": lambda x: x[:1040:2, :1060:2],
    "expanded": lambda x: x[:1, :530].expand(520, 530),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_products_and_their_gradients_equal_those_in_float64(layout):
    torch.manual_seed(0)
    left = LAYOUTS[layout](torch.randn(1060, 1060))
    right = LAYOUTS[layout](torch.randn(1060, 1060)).T
    with fast_on_cpu():
        assert uses_onednn(left, right)
        found = product_and_gradients(left, right)
        wanted = product_and_gradients(left.double(), right.double())
    for ours, exact in zip(found, wanted):
        assert (ours - exact).abs().max() < 1e-5 * exact.abs().max()


def test_small_products_and_later_ones_are_left_to_torch():
    large = torch.ones(512, 512)
    with fast_on_cpu():
        assert not uses_onednn(large[:8], large)
        with pytest.raises(RuntimeError):
            large @ torch.ones(513, 512)
    assert not uses_onednn(large, large)
