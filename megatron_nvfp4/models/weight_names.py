"""Pairs each of Megatron's parameters with the Hugging Face tensors that it holds, by the family's table.

A weight's canonical form is those tensors joined along their rows: q, k, v; or gate, up.
Routed experts are stacked in front.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_nvfp4.models.family import WeightEntry
from megatron_nvfp4.models.shapes import EXPERT, MEGATRON_PATHS, ModelShapes


@dataclass(frozen=True)
class WeightId:
    """`role` is a key of the family's `weights`, or names a linear. `layer` is None outside the layers."""

    role: str
    layer: int | None = None
    experts: range | None = None

    def __str__(self) -> str:
        return self.role if self.layer is None else f"{self.role} of layer {self.layer}"


@dataclass(frozen=True)
class RowOrder:
    """A weight's rows are several `pieces`, such as queries, keys and values, which each side interleaves.

    To interleave in n groups is to store the first n-th of every piece, then the second, and so on.
    """

    pieces: tuple[int, ...]
    megatron_groups: int | None
    """None: one for each tensor-parallel rank."""
    tensors: tuple[tuple[int, int], ...]
    """The rows and the groups of each Hugging Face tensor, which takes the next pieces."""


@dataclass(frozen=True, kw_only=True)
class Weight:
    id: WeightId
    parts: dict[str, tuple[int, ...]]
    """The name and shape of each Hugging Face tensor, in row order."""
    paths: tuple[str, ...]
    """What Megatron's layer specs call it, within a layer or else within the model."""
    module: str | None
    """Its name in recipes, if they can quantize it."""
    order: RowOrder | None
    float32: bool = False
    """Else it travels in BF16, unless it is packed."""
    zero_centered: bool | None = None
    """For a norm's gain: whether Hugging Face stores it less one."""

    def offset(self, zero_centered_in_megatron: bool) -> int:
        """What to add to Megatron's values for Hugging Face's."""
        return 0 if self.zero_centered is None else zero_centered_in_megatron - self.zero_centered

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(shape[0] for shape in self.parts.values()), *next(iter(self.parts.values()))[1:]

    @property
    def routed(self) -> bool:
        return EXPERT in next(iter(self.parts))

    @property
    def padded(self) -> bool:
        """Megatron adds rows to the vocabulary."""
        return self.id.role in ("embedding", "head")


class WeightNames:
    """Of the language model; or with `mtp`, of the decoder layers inside its MTP layers."""

    def __init__(self, shapes: ModelShapes, *, mtp: bool = False) -> None:
        self._mtp = mtp
        self._shapes, self._formulas, self._table = shapes, shapes.formulas(), shapes.family.weights
        self._roles = {end: role for role, entry in self._table.items() for end in entry.tensors}
        found: dict[tuple[WeightId, str | None, str | None], dict[str, tuple[int, ...]]] = defaultdict(dict)
        for key, name, shape in self._tensors():
            found[key][name] = shape
        self._weights = {key[0]: self._describe(*key, parts) for key, parts in found.items()}
        self._by_path: dict[tuple[int | None, str], list[Weight]] = {}
        for weight in self:
            for path in weight.paths:
                self._by_path.setdefault((weight.id.layer, path), []).append(weight)
        # The last pipeline stage keeps a copy of a tied embedding as its head.
        if embedding := self._weights.get(WeightId("embedding")):
            self._by_path.setdefault((None, "output_layer.weight"), [embedding])

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._weights.values())

    def __getitem__(self, weight: WeightId) -> Weight:
        return self._weights[replace(weight, experts=None)]

    def at(self, layer: int | None, path: str) -> list[Weight]:
        """Several, in row order, where Megatron fuses them into one parameter."""
        return self._by_path.get((layer, path), [])

    def of(self, weight: WeightId) -> list[str]:
        """In row order. The names of routed experts hold `{expert}`."""
        return list(self[weight].parts)

    def _tensors(self) -> Iterator[tuple[tuple[WeightId, str | None, str | None], str, tuple[int, ...]]]:
        """Each tensor's weight, with that weight's path and module; then its name and shape."""
        for linear in self._shapes.linears:
            path, module = linear.megatron_path, linear.module
            role = module if path == MEGATRON_PATHS.get(str(module)) else path
            if linear.mtp == self._mtp and (role := role or self._role(f"{linear.engine_name}.weight")):
                key = WeightId(role, linear.layer), path and f"{path}.weight", module
                yield key, f"{linear.name}.weight", (linear.rows, linear.columns)
                if linear.bias:
                    key = WeightId(f"{role}_bias", linear.layer), path and f"{path}.bias", None
                    yield key, f"{linear.name}.bias", (linear.rows,)
        for tensor in self._shapes.tensors:
            if tensor.mtp == self._mtp and (role := self._role(tensor.name)):
                yield (WeightId(role, tensor.layer), None, None), tensor.name, tensor.shape

    def _role(self, name: str) -> str | None:
        """The longest ending decides."""
        words = name.split(".")
        endings = (".".join(words[start:]) for start in range(len(words)))
        return next((self._roles[ending] for ending in endings if ending in self._roles), None)

    def _describe(
        self, weight: WeightId, path: str | None, module: str | None, parts: dict[str, tuple[int, ...]]
    ) -> Weight:
        entry = self._table.get(weight.role, WeightEntry())
        # A bias is ordered as its weight's rows are.
        order = self._order(self._table.get(weight.role.removesuffix("_bias"), entry), parts)
        paths = (*filter(None, [path]), *entry.megatron)
        return Weight(
            id=weight,
            parts=parts,
            paths=paths,
            module=module,
            order=order,
            float32=self._shapes.family.type_of(next(iter(parts))) == "float32",
            zero_centered=bool(self._formulas.value(entry.zero_centered)) if entry.zero_centered else None,
        )

    def _order(self, entry: WeightEntry, parts: dict[str, tuple[int, ...]]) -> RowOrder | None:
        count, rows = self._formulas.count, [shape[0] for shape in parts.values()]
        pieces = tuple(map(count, entry.pieces)) or tuple(rows)
        groups = [*map(count, entry.tensor_groups)] or [1] * len(rows)
        in_megatron = count(entry.megatron_groups) if entry.megatron_groups else None
        return RowOrder(pieces, in_megatron, tuple(zip(rows, groups, strict=True))) if pieces[1:] else None
