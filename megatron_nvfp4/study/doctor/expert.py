"""Runs one expert forward and backward, and compares it with the definition of the recipe."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format, LinearNumerics
from megatron_nvfp4.numerics import quantize
from megatron_nvfp4.numerics.linear import linear
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.study.doctor.check import (
    Status,
    default_device,
    import_optional,
    require_blackwell,
    sample_tensor,
)
from megatron_nvfp4.study.doctor.quantizers import te_recipe

type Results = dict[str, Tensor]
type Implementation = Callable[[Precision, LinearNumerics, Tensor, Tensor, Tensor], Results]

TOKENS, HIDDEN, WIDTH = 128, 512, 256
# BF16 operands and outputs cost about 0.3%. The wrong backward mode or quantizer costs 2% and more.
TOLERANCE = 0.01


def ours(precision: Precision, numerics: LinearNumerics, x: Tensor, weight: Tensor, grad: Tensor) -> Results:
    x, weight = (each.detach().to(default_device()).requires_grad_() for each in (x, weight))
    return _backward(linear(x, weight, numerics), x, weight, grad)


def transformer_engine(
    precision: Precision, numerics: LinearNumerics, x: Tensor, weight: Tensor, grad: Tensor
) -> Results:
    te = import_optional("transformer_engine.pytorch", "te")
    require_blackwell()
    rows, columns = weight.shape
    module = te.GroupedLinear(1, columns, rows, bias=False, params_dtype=torch.bfloat16, device="cuda")
    module.weight0.data.copy_(weight)
    x = x.cuda().requires_grad_()
    with te.autocast(recipe=te_recipe(precision)):
        out = module(x, [len(x)])
    return _backward(out, x, module.weight0, grad)


IMPLEMENTATIONS: dict[str, Implementation] = {"this package": ours, "TransformerEngine": transformer_engine}


def compare_expert(precision: Precision, numerics: LinearNumerics, run: Implementation) -> tuple[Status, str]:
    """Each of the two linears gets the same input everywhere, since quantizing would magnify any rounding."""
    x, errors = sample_tensor(TOKENS, HIDDEN, seed=0), {}
    for name, weight in (
        ("fc1", sample_tensor(2 * WIDTH, HIDDEN, 1)),
        ("fc2", sample_tensor(HIDDEN, WIDTH, 2)),
    ):
        grad = sample_tensor(TOKENS, len(weight), seed=3)
        found, expected = run(precision, numerics, x, weight, grad), _definition(numerics, x, weight, grad)
        for key, value in expected.items():
            error = (found[key].cpu().double() - value).norm() / value.norm()
            errors[f"{name} {key}"] = float(error.nan_to_num(nan=torch.inf))
        gate, up = expected["output"].chunk(2, dim=1)
        x = (torch.nn.functional.silu(gate) * up).bfloat16()
    worst = max(errors, key=errors.__getitem__)
    detail = f"largest relative error {errors[worst]:.1e} ({worst}); the limit is {TOLERANCE:.0e}"
    return "passed" if errors[worst] <= TOLERANCE else "failed", detail


def _backward(out: Tensor, x: Tensor, weight: Tensor, grad: Tensor) -> Results:
    out.backward(grad.to(out.device))
    assert x.grad is not None and weight.grad is not None
    return {"output": out.detach(), "input gradient": x.grad, "weight gradient": weight.grad}


def _definition(numerics: LinearNumerics, x: Tensor, weight: Tensor, grad: Tensor) -> Results:
    def rounded(values: Tensor, fmt: Format | None) -> Tensor:
        return (values if fmt is None else quantize(values, fmt).dequantize(torch.float32)).double()

    saved = forward = rounded(x, numerics.activations), rounded(weight, numerics.weights)
    if numerics.backward == "high_precision":
        saved = x.double(), weight.double()
    return {
        "output": forward[0] @ forward[1].T,
        "input gradient": grad.double() @ saved[1],
        "weight gradient": grad.double().T @ saved[0],
    }
