"""The switch to oneDNN changes no precision, and leaves PyTorch's settings as it found them."""

import os

import pytest
import torch

from prisme_hf import products
from prisme_hf.inference.loading import read_lm
from prisme_hf.products import quick_products

SETTINGS = torch.backends.mkldnn.matmul


@pytest.mark.parametrize("rows", [4, 40, 1000])
def test_products_keep_the_precision_of_float32(rows):
    torch.manual_seed(rows)
    vectors, weight = torch.randn(rows, 512), torch.randn(768, 512)
    with quick_products(rows):
        product = torch.nn.functional.linear(vectors, weight)
    assert (product - vectors.double() @ weight.double().T).abs().max() < 1e-3


@pytest.mark.parametrize("own", ["none", "ieee"])
def test_the_setting_is_restored_after_an_error(own, monkeypatch):
    monkeypatch.setattr(products, "has_slow_defaults", lambda: True)
    SETTINGS.fp32_precision = own
    try:
        with pytest.raises(KeyError), quick_products(), quick_products():
            assert SETTINGS.fp32_precision == ("bf16" if own == "none" else own)
            raise KeyError
        assert SETTINGS.fp32_precision == own
    finally:
        SETTINGS.fp32_precision = "none"


def test_the_kernels_that_are_kept_are_limited_before_a_backbone_can_run(base, monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    read_lm(base)
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "128"
