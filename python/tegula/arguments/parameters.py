"""How each parameter of a kernel treats its argument."""

from __future__ import annotations

import inspect
from collections.abc import Collection

from tegula.errors import ArgumentError
from tegula.language import dtypes
from tegula.language.source import SourceFunction, is_constexpr_annotation

_PYTHON_TYPES = {"int": dtypes.int32, "bool": dtypes.int1, "float": dtypes.float32}


class KernelParam:
    def __init__(
        self,
        num: int,
        param: inspect.Parameter,
        do_not_specialize: bool,
        do_not_specialize_on_alignment: bool,
    ) -> None:
        annotation = param.annotation
        text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
        self._param = param
        self.num, self.name, self.default = num, param.name, param.default
        self.is_constexpr = is_constexpr_annotation(annotation)
        self.is_const = text.rpartition(".")[2] == "const"
        self.dtype = annotation if isinstance(annotation, dtypes.dtype) else _dtype_named(text)
        """The annotated type, which overrides the argument's own."""
        self.do_not_specialize = do_not_specialize
        self.do_not_specialize_on_alignment = do_not_specialize_on_alignment

    def __repr__(self) -> str:
        return f"KernelParam({self.num}, {self._param})"

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    @property
    def annotation_type(self) -> str:
        return dtypes.spell_type(self.dtype) if self.dtype else ""

    @property
    def annotation(self) -> str:
        return "constexpr" if self.is_constexpr else "const" if self.is_const else self.annotation_type


def parameters_of(
    function: SourceFunction, no_value: Collection[int | str], no_alignment: Collection[int | str]
) -> list[KernelParam]:
    for chosen in (*no_value, *no_alignment):
        if not isinstance(chosen, (int, str)):
            raise ArgumentError(f"do_not_specialize takes parameters' names or positions, not {chosen!r}")
    return [
        KernelParam(at, each, at in no_value or name in no_value, at in no_alignment or name in no_alignment)
        for at, (name, each) in enumerate(function.signature.parameters.items())
    ]


def _dtype_named(text: str) -> dtypes.dtype | None:
    """The type in an annotation that is text, as all are under `from __future__ import annotations`."""
    outer, _, inner = text.partition("(")
    word = outer.rpartition(".")[2]
    if word == "pointer_type" and (element := _dtype_named(inner.removesuffix(")"))):
        return dtypes.pointer_type(element)
    found = _PYTHON_TYPES.get(word) or getattr(dtypes, word, None)
    return found if isinstance(found, dtypes.dtype) else None
