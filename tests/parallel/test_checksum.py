"""The checksum by which ranks tell that their inputs differ."""

import pytest
import torch

from turnout.parallel.checksum import checksum, make_keys


@pytest.fixture
def digest(device):
    keys = make_keys(device)
    return lambda *tensors: checksum([tensor.to(device) for tensor in tensors], keys).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 2), (6, 7), (8, 2**14)])
def test_any_change_of_values_signs_or_order_shows(digest, shape, dtype):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    odd_columns, odd_rows, last_bit = x.clone(), x.clone(), x.clone()
    odd_columns[:, 1::2] *= -1
    odd_rows[1::2] *= -1
    last_bit.view(torch.uint8)[-1, -1] ^= 1
    variants = [x, -x, 2 * x, x.flip(0), x.flip(1), x.T, odd_columns, odd_rows, last_bit, 0 * x.abs(), 0 * x + 1]
    assert len(set(map(digest, variants))) == len(variants)


def test_every_byte_of_every_tensor_counts(digest):
    tensors = [torch.zeros(3, dtype=dtype) for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float32)]
    found = {digest(*tensors)}
    for tensor in tensors:
        for byte in tensor.view(torch.uint8):
            byte.fill_(128)
            found.add(digest(*tensors))
            byte.zero_()
    assert len(found) == 1 + sum(tensor.nbytes for tensor in tensors)


def test_only_the_values_count(digest):
    x = torch.tensor([[1.0, torch.nan, 3.0], [4.0, 5.0, torch.inf]])
    assert digest(x) == digest(x.T.contiguous().T) == digest(x.clone().requires_grad_())
    assert digest(x[0, :1].expand(4)) == digest(torch.ones(4)) == digest(torch.full((4,), -1j).conj().imag)
    assert digest(x[:0], x) == digest(x)
