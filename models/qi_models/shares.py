"""One rank's share of a model: a branch of guidance, and a part of each decoder layer.

The network is not told. It is built from narrower tensors and sizes, on operations that add up the parts.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Ops, Stream, Vector, Weight
from qi_models.errors import LoadError
from qi_models.guidance import Guidance
from qi_models.interface import Model, Network
from qi_models.layers.decoder import DecoderSizes
from qi_models.weights import Builder, Rows, Tensors, count_parameters

Sum = Callable[[Tensor], None]
"""Replaces a tensor by its sum over some ranks."""
SPLIT = re.compile(r"\.layers\.\d+\.(?:self_attn|mlp)\.(?:q|k|v|gate|up|(?P<by_input>o|down))_proj\.weight$")


class Share(NamedTuple):
    """Ranks count the parts of the first branch, then those of the second."""

    branches: int
    parts: int
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.branches * self.parts

    @property
    def branch(self) -> int:
        return self.rank // self.parts

    @property
    def part(self) -> int:
        return self.rank % self.parts

    def check(self, model: Model) -> None:
        """It can be shared if its network is handed a `Guidance`, and the sizes of all its decoders."""
        given = {type(each): each for each in getattr(model.build, "arguments", ())}
        if not given.keys() >= {Guidance, DecoderSizes}:
            raise LoadError(f"--guidance-parallel and --tensor-parallel are not for {model.family}")
        if given[Guidance].branches < self.branches:
            raise LoadError("--guidance-parallel: at a guidance of 1 there is only one branch")
        if (sizes := given[DecoderSizes]).key_heads % self.parts or sizes.hidden % self.parts:
            raise LoadError(
                f"--tensor-parallel {self.parts}: it must divide the model's {sizes.key_heads} key heads "
                f"and its feed-forward width of {sizes.hidden}"
            )

    def parameters(self, model: Model) -> int:
        whole = _builder(model).tensors
        return (
            model.parameters * count_parameters(_Part(whole, self).shapes) // count_parameters(whole.shapes)
        )

    def build(self, model: Model, ops: Ops, over_parts: Sum, over_branches: Sum, **options: Any) -> Network:
        def divide(argument: object) -> object:
            if isinstance(argument, Guidance) and self.branches > 1:
                return _Branch(argument.scale, self.branch, over_branches)
            if isinstance(argument, DecoderSizes):
                counts: Any = {
                    n: getattr(argument, n) // self.parts for n in ("hidden", "heads", "key_heads")
                }
                return replace(argument, **counts)
            return argument

        build = _builder(model)
        build = replace(build, arguments=tuple(map(divide, build.arguments)))
        if self.parts > 1:
            build, ops = (
                replace(build, tensors=_Part(build.tensors, self)),
                cast(Ops, _Summing(ops, over_parts)),
            )
        return build(ops, **options)


def _builder(model: Model) -> Builder[Network]:
    assert isinstance(model.build, Builder)
    return model.build


@dataclass(frozen=True)
class _Branch(Guidance):
    own: int
    add_up: Sum

    def rows(self, each_branch: Tensor) -> Tensor:
        return each_branch[:, self.own].contiguous()

    def combine(self, velocities: Tensor) -> Tensor:
        self.add_up(term := velocities.float() * (1 - self.scale if self.own else self.scale))
        return term


class _SomeInputs(Tensor):
    """A matrix with only some of its columns."""


class _Partial(Weight):
    """Its product is one term of a sum."""


class _Part:
    """Whole heads and hidden channels: the rows that make them, and the columns that read them."""

    def __init__(self, whole: Tensors, share: Share) -> None:
        self._whole, self._share, self.files = whole, share, whole.files
        matches = filter(None, map(SPLIT.search, whole.shapes))
        self._axes = {match.string: int(bool(match["by_input"])) for match in matches}
        self.shapes = {
            name: tuple(
                n // share.parts if axis == self._axes.get(name) else n for axis, n in enumerate(shape)
            )
            for name, shape in whole.shapes.items()
        }

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        tensor = self._whole.read(name, device, dtype, rows)
        if (axis := self._axes.get(name)) is None:
            return tensor
        part = tensor.chunk(self._share.parts, axis)[self._share.part].clone()
        return part.as_subclass(_SomeInputs) if axis else part


class _Summing:
    """Stands in for any `Ops`."""

    def __init__(self, ops: Ops, add_up: Sum) -> None:
        self._ops, self._add_up = ops, add_up

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, paired: int = 0) -> Weight:
        if not isinstance(matrix, _SomeInputs):
            return self._ops.pack(matrix, bias, paired=paired)
        assert bias is None, "every rank would add it"
        return _Partial(**vars(self._ops.pack(matrix.as_subclass(Tensor))))

    def narrow(self, weight: Weight, codes_inputs: bool) -> Weight:
        return type(weight)(**vars(self._ops.narrow(weight, codes_inputs)))

    def add_linear(
        self, residual: Tensor | None, x: Tensor | Stream, weight: Weight, scale: Vector,
        gate: Vector | None = None, epsilon: float = NORM_EPSILON,
    ) -> Stream:  # fmt: skip
        if not isinstance(weight, _Partial):
            return self._ops.add_linear(residual, x, weight, scale, gate, epsilon)
        assert residual is not None and gate is None
        self._add_up(product := self._ops.linear(x, weight))
        return self._ops.norm(residual + product, scale, epsilon)
