"""Names that make sense only inside Triton's own compiler.

They import, so that a library which only mentions one still loads. Using one raises an error with the reason.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, NoReturn

from tegula.errors import TritonInternalError

_FRONT_END = "it belongs to Triton's front end, which builds IR that Tegula does not have"

_NO_E4B15 = "it converts to or from float8e4b15, which no value can have"

# module: {reason: names}. `Class.member` is a member of one of our classes.
NAMES: dict[str, dict[str, str]] = {
    "triton.compiler.code_generator": {
        _FRONT_END: "ASTFunction BoundJITMethod CodeGenerator ContainsReturnChecker ast_to_ttir "
        "check_identifier_legality enter_sub_region flatten_values_to_ir mangle_fn normalize_value "
        "unflatten_ir_values"
    },
    "triton.language.core": {_FRONT_END: "check_bit_width dispatch"},
    "triton.language.semantic": {
        _FRONT_END: "TritonSemantic.associative_scan TritonSemantic.atom_red_typechecking_impl "
        "TritonSemantic.binary_op_sanitize_overflow_impl TritonSemantic.check_ptr_type_impl "
        "TritonSemantic.deduce_scale_factor TritonSemantic.map_elementwise TritonSemantic.reduction "
        "TritonSemantic.validate_store_like TritonSemantic.verify_scaled_shape"
    },
    "triton.language.extra.cuda": {_NO_E4B15: "convert_custom_float8_sm70 convert_custom_float8_sm80"},
    "triton.language.extra.cuda.utils": {
        _NO_E4B15: "convert_custom_float8 convert_custom_float8_sm70 convert_custom_float8_sm80 "
        "convert_float16_to_fp8e4b15 convert_fp8e4b15_to_float16"
    },
}


class _Internal:
    """A class, so that it can be subclassed, patched and given to `isinstance`."""

    path: str
    reason: str

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TritonInternalError(f"Tegula has no {cls.path}: {cls.reason}")


@functools.cache
def _stand_in(path: str, reason: str) -> type:
    return type(path.rpartition(".")[2], (_Internal,), {"path": path, "reason": reason})


def add_to(module: ModuleType, path: str) -> None:
    """`module` is what `import path` gives."""
    for reason, names in NAMES.get(path, {}).items():
        for name in names.split():
            owner, _, member = name.rpartition(".")
            setattr(getattr(module, owner) if owner else module, member, _stand_in(f"{path}.{name}", reason))


def reason_for(value: Any) -> str | None:
    """Why `value` only raises an error, if it does."""
    return getattr(value, "reason", None) if isinstance(value, type) and _Internal in value.__mro__ else None
