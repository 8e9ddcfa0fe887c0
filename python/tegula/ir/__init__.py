"""MLIR and our dialects. Importing this package loads MLIR, so launch paths import it lazily."""

from tegula.dialects import *
from tegula.dialects.tilegpu import *
from tegula.ir.builder import Builder, attribute, mark, replace, set_attribute
from tegula.ir.forms import address_of, operation_forms
from tegula.ir.loader import Block, Module, Region, Type, Value, context, mlir
from tegula.ir.modules import (
    kernel_of,
    module_op,
    parse_module,
    print_module,
    run_pipeline,
    to_llvm_ir,
    verify,
)
from tegula.ir.reading import (
    Use,
    argument_attribute,
    arguments_of,
    attribute_of,
    block_of,
    constant_of,
    find,
    holder_of,
    is_used,
    made_by,
    operations_of,
    producer_of,
    reversed_operations_of,
    source_line,
    users_of,
    uses_of,
    walk,
)
from tegula.ir.types import (
    bases_of,
    bit_width,
    element_of,
    is_float,
    is_fp8,
    is_pointer,
    make_type,
    numpy_dtype,
    pointee_of,
    shape_of,
    size_of,
    tile_in,
)
