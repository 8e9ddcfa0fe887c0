"""Every name of PyTorch's that Tegula replaces, with the reason. None changes a program without our kernels.

`import tegula` does not import PyTorch. A patch is applied when its module is imported, or at once if it
already is. They are written for the releases in `SUPPORTED`. With any other, no launch enters a graph.

While Inductor works on host tensors, `torch/inductor` also replaces the lowerings of convolutions, `cat`
and `flex_attention`, the class of its kernels, and how they are combined and timed. Each says there why.

A warm launch also calls `torch._C._increment_version` (`arguments/writes.py`) and ATen's `is_neg`
(`arguments/dispatch.py`), whose public forms would slow it by half.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tegula.runtime import KernelInterface, interception

SUPPORTED = ("2.11", "2.12", "2.13")
UNCACHEABLE = "tegula-uncached:"
"""Starts the key of a launch that Dynamo's own graph does not show."""

our_operators: set[str] = set()
"""The names of those that launch kernels."""

_LAUNCH_MODULES = (
    "arguments.dispatch compiler.bundles compiler.kernel runtime.dispatch runtime.interface runtime.jit "
    "tuning.autotuner tuning.heuristics"
)


def version_problem() -> str | None:
    version = sys.modules["torch"].__version__
    if ".".join(version.split(".")[:2]) in SUPPORTED:
        return None
    return f"Tegula traces launches with PyTorch {SUPPORTED[0]} to {SUPPORTED[-1]}, but this is {version}"


def _ours(name: str) -> Any:
    return importlib.import_module(f"tegula.{name}")


def _recognise_kernels(builder: Any) -> None:
    """Dynamo has no way to register a type. It would trace our Python, or rebuild a kernel from its text.

    For a Hopper GPU it also takes `TensorDescriptor.from_tensor` for its own.
    """
    original = builder.VariableBuilder._wrap
    kinds = KernelInterface, _ours("compiler.kernel").CompiledKernel, _ours("compiler.bundles").BundledKernel
    plain = _ours("language.host").TensorDescriptor.from_tensor, _ours("hooks").set_allocator

    @functools.wraps(original)
    def wrap(self: Any, value: Any) -> Any:
        if issubclass(type(value), kinds):
            self.install_guards(builder.GuardBuilder.ID_MATCH)
            return _ours("frameworks.torch.dynamo").KernelVariable(value, source=self.source)
        if any(value is function for function in plain):
            return builder.UserFunctionVariable.create_with_source(value, self.source)
        return original(self, value)

    builder.VariableBuilder._wrap = wrap
    _skip_launch_frames()


def _skip_launch_frames() -> None:
    """Where Dynamo gives up on a function, it compiles each one that this calls. Ours are to be left out.

    `torch.compiler.disable` would do that too, but makes every launch slower.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for name in _LAUNCH_MODULES.split():
        for code in _code_in(module := _ours(name), module.__name__):
            frames.set_code_exec_strategy(code, skip)


def _code_in(owner: Any, module: str) -> Iterator[types.CodeType]:
    members: list[Any]
    if isinstance(owner, types.CodeType):
        yield owner
        members = [each for each in owner.co_consts if isinstance(each, types.CodeType)]
    elif isinstance(owner, types.FunctionType):
        members = [owner.__code__]
    else:
        defined = (each for each in vars(owner).values() if isinstance(each, (type, types.FunctionType)))
        members = [each for each in defined if each.__module__ == module]
    for member in members:
        yield from _code_in(member, module)


def _accept_kernels(triton: Any) -> None:
    """`wrap_triton` refuses all but Triton's classes, and has PyTorch rebuild those from their text.

    Its code is replaced, and not its name, which programs import before they import Tegula. The cache key of
    a `triton_op` would also hold the text of its kernels, and has no use for ours.
    """
    function, listed = triton.wrap_triton, triton.get_triton_kernels_for_op
    original = types.FunctionType(function.__code__, function.__globals__)

    def wrap(kernel: Any) -> Any:
        if not isinstance(kernel, KernelInterface):
            return original(kernel)
        if sys.modules["torch"].fx.experimental.proxy_tensor.get_proxy_mode() is None:
            return kernel
        return _ours("frameworks.torch.dispatch_tracing").Traceable(kernel)

    def wrap_triton(triton_kernel: Any, /) -> Any:
        return globals()["_tegula_wrap_triton"](triton_kernel)  # The globals will be PyTorch's.

    @functools.wraps(listed)
    def list_others(name: str) -> list[Any]:
        return [kernel for kernel in listed(name) if not isinstance(kernel, KernelInterface)]

    triton._tegula_wrap_triton, function.__code__ = wrap, wrap_triton.__code__
    triton.get_triton_kernels_for_op = list_others
    interception.tracers.append(_trace_fake_launch)


def _trace_fake_launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    native = sys.modules["torch"]._C
    if native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is None:
        return False
    if (handler := interception.interceptor.get()) is not None:
        handler(kernel, grid, *args, **kwargs)
        return True
    return bool(_ours("frameworks.torch.dispatch_tracing").trace(kernel, grid, args, kwargs))


def _remember_bases(functional: Any) -> None:
    """A view that is made inside a `triton_op` has no `_base` while it is traced, and a launch needs that."""
    original = functional.FunctionalTensor.__new__
    bases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(original)
    def new(cls: type, elem: Any, *args: Any, **kwargs: Any) -> Any:
        made = original(cls, elem, *args, **kwargs)
        if (
            sys.modules["torch._library.triton"].triton_ops_to_kernels
            and made.layout == functional.torch.strided
        ):
            storage = functional.torch._C._storage_id(elem)
            if made.is_base_tensor():
                bases.setdefault(storage, made)
            else:
                made._tegula_base = bases.get(storage)
        return made

    functional.FunctionalTensor.__new__ = staticmethod(new)


def _keep_hidden_launches_uncached(cache: Any) -> None:
    """This cache's key is Dynamo's graph, which shows no launch in a `triton_op` or a backward formula.

    A stored entry would stand for whatever those launch later. Inductor's cache sees them, and still works.
    """
    original = cache.AOTAutogradCache.save

    @functools.wraps(original)
    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if UNCACHEABLE not in f"{entry.aot_forward_graph_str}{entry.aot_backward_graph_str}":
            original(key, entry, *args, **kwargs)

    cache.AOTAutogradCache.save = staticmethod(save)


def _read_before_writes(ir: Any) -> None:
    """Inductor may compute `y = x * x` after an operator that later writes `x`, and so from the new values.

    It asks for the old values' readers just after it has placed the operator. This asks before.
    A model that AOTInductor builds for a GPU has no Python, so there a launch is lowered to a kernel instead.
    """
    original = ir.FallbackKernel.create.__func__

    @functools.wraps(original)
    def create(cls: type, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kernel, ir.torch._ops.OpOverload) and kernel.name() in our_operators:
            is_for_gpu = ir.V.graph.aot_mode and "cuda" in ir.V.graph.device_types and _has_alias()
            if is_for_gpu and kernel.namespace == "tegula_graph":
                return _ours("frameworks.torch.inductor.ahead_of_time").lower_launch(*args)
            for parameter, value in ir.library_utils.zip_schema(kernel._schema, args, kwargs):
                for tensor in ir.pytree.tree_leaves(value) if parameter.alias_info else ():
                    if isinstance(tensor, ir.IRNode):
                        tensor.realize()
                        ir.V.graph.mark_buffer_mutated(tensor.get_name())
        return original(cls, kernel, *args, **kwargs)

    ir.FallbackKernel.create = classmethod(create)


def _copy_offset_inputs_plainly(module: Any) -> None:
    """The copy that an operator writes is made with `as_strided`, from the start of the tensor's storage.

    Inductor takes an input to begin there, so for one with an offset it copies the wrong memory.
    """
    original = module._generate_new_op_kwargs_from_bases

    @functools.wraps(original)
    def generate(schema: Any, kwargs: Any, all_bases: Any, copied: Any, *args: Any, **options: Any) -> Any:
        if schema.name.startswith("tegula_graph::"):
            # Views of a base are made again at their offsets in its storage.
            views = [name.rpartition("_")[0] for name in kwargs if name.endswith(("_size", "_alias"))]
            views += [name.removesuffix("_slice_dim") for name in kwargs if name.endswith("_slice_dim")]
            viewed = {kwargs[f"{name}_base_index"] for name in views}
            offsets = {index: all_bases[index].storage_offset() for index in copied if index not in viewed}
            plain = {index for index, offset in offsets.items() if type(offset) is not int or offset}
            all_bases = [base.clone() if index in plain else base for index, base in enumerate(all_bases)]
            copied = tuple(index for index in copied if index not in plain)
        return original(schema, kwargs, all_bases, copied, *args, **options)

    module._generate_new_op_kwargs_from_bases = generate


def variant_of(function: Any, constants: Mapping[Any, Any] | None = None, **names: Any) -> Any:
    """A copy of one of PyTorch's functions, with some of its literals and global names replaced."""
    code, constants = function.__code__, constants or {}
    code = code.replace(co_consts=tuple(constants.get(each, each) for each in code.co_consts))
    scope = function.__globals__ | names if names else function.__globals__
    return types.FunctionType(code, scope, function.__name__, function.__defaults__)


def without_cpu_case(function: Any) -> Any:
    """The variant that takes host tensors as it does a GPU's."""
    return variant_of(function, {"cpu": "no device"})


def _has_alias() -> bool:
    return "tegula.compat" in sys.modules and sys.modules["tegula.compat"].is_installed()


_has_alias._dynamo_marked_constant = True  # type: ignore[attr-defined]  # As `assume_constant_result` does.


def _writes_host_kernels() -> bool:
    return _has_alias() and sys.modules["torch._inductor.config"].cpu_backend == "triton"


def _lower_for_host_tensors(graph: Any) -> None:
    """Through the alias alone, Inductor calls nothing of ours before it has chosen its templates."""
    original = graph.GraphLowering.run

    @functools.wraps(original)
    def run(self: Any, *args: Any) -> Any:
        if not _writes_host_kernels():
            return original(self, *args)
        with _ours("frameworks.torch.inductor.lowerings").in_use(self):
            return original(self, *args)

    graph.GraphLowering.run = run


def _key_graphs_by_target(cache: Any) -> None:
    """Without a GPU, the key of a compiled graph says nothing of who chose its tiles, or for which target."""
    original = cache.FxGraphHashDetails.__init__

    @functools.wraps(original)
    def describe(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _writes_host_kernels():
            self.tegula = _ours("frameworks.torch.inductor.lowerings").cache_key()

    cache.FxGraphHashDetails.__init__ = describe


def _train_attention_on_host(attention: Any) -> None:
    """`flex_attention` refuses gradients and row maxima of host tensors, as the C++ template has none."""

    def replace(name: str) -> None:
        original = getattr(attention, name)
        anywhere = without_cpu_case(original)

        def either(*args: Any) -> Any:
            return anywhere(*args) if _has_alias() else original(*args)

        setattr(attention, name, either)

    replace("_validate_device")
    replace("_apply_kernel_options")


def used_results() -> set[int]:
    """Of the operator that Inductor is lowering."""
    node = sys.modules["torch._inductor.virtualized"].V.graph.current_node
    return {user.args[1] for user in node.users if user.users}


def _ask_only_for_used_statistics(attention: Any) -> None:
    """After the patch above, the C++ template would refuse every call outside `no_grad`."""
    original = attention.lower_cpu

    @functools.wraps(original)
    def lower_cpu(query: Any, key: Any, value: Any, score: Any, mask: Any, scale: Any, *rest: Any) -> Any:
        options, *captured = rest
        if _has_alias():
            if used_results() - {0}:
                raise NotImplementedError(
                    "Inductor's C++ has neither gradients nor row statistics of flex_attention. Compile with "
                    'backend="tegula"'
                )
            options = {**options, "OUTPUT_LOGSUMEXP": False}
        return original(query, key, value, score, mask, scale, options, *captured)

    attention.lower_cpu = lower_cpu


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch._dynamo.variables.builder": _recognise_kernels,
    "torch._functorch._aot_autograd.autograd_cache": _keep_hidden_launches_uncached,
    "torch._higher_order_ops.auto_functionalize": _copy_offset_inputs_plainly,
    "torch._inductor.codecache": _key_graphs_by_target,
    "torch._inductor.graph": _lower_for_host_tensors,
    "torch._inductor.ir": _read_before_writes,
    "torch._inductor.kernel.flex.flex_attention": _ask_only_for_used_statistics,
    "torch._library.triton": _accept_kernels,
    "torch._subclasses.functional_tensor": _remember_bases,
    "torch.nn.attention.flex_attention": _train_attention_on_host,
}


def _patch(module: types.ModuleType) -> None:
    try:
        PATCHES[module.__name__](module)
    except AttributeError as error:
        if (problem := version_problem()) is None:
            raise
        warnings.warn(f"{problem}, where {error}. Do not launch under torch.compile", stacklevel=2)


_waiting: set[str] = set()
"""Modules that were imported before Tegula. One may be half done, if it is what imported `triton`."""


def _patch_finished_modules() -> None:
    for name in list(_waiting):
        module = sys.modules.get(name)
        if name in _waiting and module is not None and not getattr(module.__spec__, "_initializing", False):
            _waiting.discard(name)
            _patch(module)


class _PatchOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if _waiting:
            _patch_finished_modules()
        if name not in PATCHES:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve many modules.
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def apply() -> None:
    sys.meta_path.insert(0, _PatchOnImport())
    _waiting.update(PATCHES.keys() & sys.modules.keys())
    _patch_finished_modules()
