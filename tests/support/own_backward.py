"""Subclasses of `torch.autograd.Function` whose backward is not their forward's derivative."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable


class Reversed(Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient.neg() * context.factor, None


class Binarised(Function):
    """A straight-through estimator, which writes to its cotangent's copy."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gradient = gradient.clone()
        gradient[x.abs() > 0.5] = 0
        return gradient


class Clipped(Function):
    """Its backward is not linear, so it must get all the cotangents at once, and each whole."""

    @staticmethod
    def forward(x, bias, limit=0.01):
        return x + bias, x * 2, x.exp(), x.argmax(-1), x.abs()

    @staticmethod
    def setup_context(context, inputs, output):
        context.limit = inputs[2]
        context.mark_non_differentiable(output[4])

    @staticmethod
    def backward(context, first, second, unused, *_):
        total = (first + second + unused).clamp(-context.limit, context.limit)
        return total, first * 3 if context.needs_input_grad[1] else None, None


class Constant(Function):
    """Its backward ignores its cotangent, and gives the second argument none."""

    @staticmethod
    def forward(context, x, other):
        context.save_for_backward(y := x * other)
        return y

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0] / 100, None


class Halved(Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


reverse = Reversed.apply


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.other = (
            torch.nn.Parameter(torch.randn(shape) / 2) for shape in ((10, 10), 10, 10)
        )

    def forward(self, x):
        x = reverse(x, 0.5) + Reversed.apply(x, 2.0) @ Binarised.apply(self.weight) / 4
        first, second, _, best, size = Clipped.apply(x, self.bias)
        y = first * first + second * size + best[:, None] / 9
        return Halved.apply(y + Constant.apply(x, self.other)).tanh()
