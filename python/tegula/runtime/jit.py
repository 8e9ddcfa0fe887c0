"""`@tegula.jit`."""

from __future__ import annotations

import ast
import functools
import textwrap
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tegula.arguments.adapters import MockTensor
from tegula.arguments.binding import Binding
from tegula.arguments.dispatch import Dispatcher, present_state
from tegula.arguments.parameters import parameters_of
from tegula.backends.interface import INERT_OPTIONS, OPTION_NAMES, Options
from tegula.compiler.introspection import Introspection
from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.dependencies import Dependencies, Watch
from tegula.frontend.signature import show_argument
from tegula.language.source import SourceFunction
from tegula.runtime.interception import is_traced
from tegula.runtime.interface import KernelInterface
from tegula.runtime.plan import LaunchPlan
from tegula.runtime.variants import Variants

if TYPE_CHECKING:
    from tegula.compiler import CompiledKernel

_Function = TypeVar("_Function")
_DEFAULT_OPTIONS = Options()


class JITFunction(SourceFunction, KernelInterface[_Function]):
    """A kernel. `kernel[grid](*args)` compiles it for those arguments if need be, and launches it.

    `repr(specialization)` names each variant, and `launch_metadata(grid, metadata, arguments)` adds to
    what launch hooks are told.
    """

    __qualname__: str

    def __init__(
        self,
        fn: Callable[..., Any],
        version: Any = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        launch_metadata: Callable[..., Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__(fn)
        self.module = self.fn.__module__
        self.version = version
        self.do_not_specialize = _as_list(do_not_specialize)
        self.do_not_specialize_on_alignment = _as_list(do_not_specialize_on_alignment)
        self.debug = debug
        self.noinline = noinline
        self._repr = repr
        self.launch_metadata = launch_metadata
        self.params = parameters_of(self, self.do_not_specialize, self.do_not_specialize_on_alignment)
        self.constexprs = [parameter.num for parameter in self.params if parameter.is_constexpr]
        self.starting_line_number = self.first_line
        self.raw_src = self.lines
        self.used_global_vals: dict[Any, Any] = {}
        self.hash: str | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Makes all that is not pickled."""
        self.__globals__ = self.fn.__globals__
        self._hash_lock = threading.RLock()
        self._dependencies: Dependencies | None = None
        self._kernels = Variants(self)
        self.pre_run_hooks: list[Callable[..., Any]] = []
        self._dispatcher = Dispatcher(
            self.arg_names,
            self._miss,
            by_value=[parameter.name for parameter in self.params if parameter.is_constexpr],
            defaults={
                parameter.name: parameter.default for parameter in self.params if parameter.has_default
            },
        )

    def __repr__(self) -> str:
        return f"JITFunction({self.__module__}:{self.__qualname__})"

    def __reduce__(self) -> Any:
        import pickle

        from tegula.runtime.pickling import dumps

        return pickle.loads, (dumps(self),)

    def __deepcopy__(self, memo: Any = None) -> JITFunction:
        return self  # As for any function.

    __copy__ = __deepcopy__

    def repr(self, specialization: Any) -> str:
        return self.__name__ if self._repr is None else self._repr(specialization)

    @property
    def src(self) -> str:
        """The text from `def` on. Assigning to it changes what is compiled from then on."""
        return textwrap.dedent("".join(self.lines[self.tree.lineno - self.first_line :]))

    @src.setter
    def src(self, text: str) -> None:
        self._unsafe_update_src(text)

    def _unsafe_update_src(self, new_src: str) -> None:
        try:
            statements = ast.parse(textwrap.dedent(new_src)).body
        except (SyntaxError, ValueError) as error:
            raise CompilationError(f"the new source of {self.__name__} is not Python: {error}") from None
        if len(statements) != 1 or not isinstance(statements[0], ast.FunctionDef):
            raise CompilationError(f"the new source of {self.__name__} must be one `def`")
        names = [node.arg for node in ast.walk(statements[0].args) if isinstance(node, ast.arg)]
        if sorted(names) != sorted(self.arg_names):
            raise CompilationError(f"the new source of {self.__name__} must keep its parameters")
        self.first_line = self.tree.lineno
        self.lines = textwrap.dedent(new_src).splitlines(keepends=True)
        del self.tree

    def parse(self) -> ast.Module:
        return ast.parse(self.src)

    @property
    def cache_key(self) -> str:
        """A digest of the source and all that it reaches, whatever file and line they are at."""
        if self.fn is not None and (self._dependencies is None or self._dependencies.changed()):
            self._dependencies = Dependencies(self)
            self.hash = self._dependencies.portable_digest
        return str(self.hash)

    @property
    def revision(self) -> object:
        """For a framework's own cache in this process: it changes whenever a launch would compile anew."""
        key, read = self.cache_key, self._dependencies
        return key if read is None else read.digest if read.is_complete else read

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        """`hook(*args, **kwargs)` is called before every launch and warm-up."""
        if not callable(hook):
            raise TypeError(f"a hook must be callable, but is {hook!r}")
        self.pre_run_hooks.append(hook)

    def run(self, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or self._is_intercepted():
            return self._run(grid, args, kwargs, warmup)
        return self._dispatcher.call(grid, *args, **kwargs)

    def _is_intercepted(self) -> bool:
        """Whether a subclass or a patch has replaced `run`, and so must see every launch."""
        return "run" in vars(self) or type(self).run is not _RUN

    def _miss(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_intercepted():
            return self.run(*args, grid=grid, warmup=False, **kwargs)
        if is_traced(self, grid, args, kwargs):
            return None
        try:
            return self._run(grid, args, kwargs, warmup=False)
        except CompilationError as error:
            raise error.with_traceback(None) from error.__cause__  # Leaves the launch and the kernel's lines.

    def _run(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], warmup: bool) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        state = present_state()
        plan = self.plan(*args, **kwargs)
        wanted = plan.binding.signature, plan.target, plan.options
        variant = self._kernels.find(*wanted)
        kernel = (
            variant.kernel
            if variant
            else self._kernels.compile(wanted[0], plan.placement, plan.options, warmup)
        )
        if warmup or kernel is None:
            return kernel
        plan._launch(kernel, grid)
        if variant := variant or self._kernels.find(*wanted):
            own = vars(self)
            unchanged = Watch(own, "debug", self.debug), Watch(own, "run"), Watch(type(self), "run", _RUN)
            hooked = Watch(own, "pre_run_hooks", self.pre_run_hooks), Watch(self.pre_run_hooks)
            watches = *state, *unchanged, *hooked, *variant.dependencies.watches
            self._dispatcher.remember_launch(
                args, kwargs, variant.kernel, plan.binding, plan.placement, watches
            )
        return kernel

    def plan(self, /, *args: Any, **kwargs: Any) -> LaunchPlan:
        """Works out a launch's target, arrays and specialisation. It compiles and runs nothing."""
        chosen = {name: value for name, value in kwargs.items() if name in OPTION_NAMES}
        arguments = self._name_arguments(args, kwargs)
        for name in chosen.keys() & arguments.keys() & {"debug", *INERT_OPTIONS}:
            del chosen[name]
        if self.debug:
            chosen["debug"] = True
        binding = Binding(self.__name__)
        for parameter in self.params:
            binding.add(parameter, arguments[parameter.name])
        binding.mark_overlaps()
        options = Options.resolve(chosen)
        return LaunchPlan(self, arguments, kwargs, binding, binding.place(), options)

    def _name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        own = {
            name: value
            for name, value in kwargs.items()
            if name in self.arg_names or name not in OPTION_NAMES
        }
        if any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in self.signature.parameters.values()
        ):
            raise ArgumentError(f"cannot launch {self.__name__}: a kernel cannot take *args or **kwargs")
        try:
            bound = self.signature.bind(*args, **own)
        except TypeError as error:
            # An unknown name explains a missing one, so it comes first.
            unknown = [f"it has no parameter `{name}`" for name in own if name not in self.arg_names]
            problem = unknown[0] if unknown else error
            raise ArgumentError(
                f"cannot launch {self.__name__}({', '.join(self.arg_names)}): {problem}"
            ) from None
        bound.apply_defaults()
        return bound.arguments

    def preload(self, specialization_data: str | bytes) -> CompiledKernel:
        """Compiles the variant that a compile hook was once given as `compile["specialization_data"]`."""
        kernel: CompiledKernel = self._kernels.preload(specialization_data)
        return kernel

    def specialize(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """The variant for these arguments. Launching it never compiles, and refuses what does not fit."""
        return self.plan(*map(MockTensor.wrap_dtype, args), **kwargs).compile()

    @property
    def overloads(self) -> dict[str, CompiledKernel]:
        """The variants that this process has used, each under a description of what it is for."""
        found = {}
        for kernel in self._kernels.kernels():
            parts = [f"{name}: {show_argument(each)}" for name, each in kernel.signature.items()]
            options = vars(kernel.metadata.options).items()
            parts += [
                f"{name}={value}" for name, value in options if value != getattr(_DEFAULT_OPTIONS, name)
            ]
            found[f"{kernel.metadata.target}({', '.join(parts)})"] = kernel
        return found

    def clear_cache(self) -> None:
        """Forgets the variants in memory. The disk cache keeps them."""
        self._dispatcher.forget()
        self._kernels.clear()
        self._dependencies = None


def _as_list(chosen: Iterable[int | str] | None) -> list[int | str]:
    return [chosen] if isinstance(chosen, (int, str)) else list(chosen or ())


def _for_each_variant(name: str) -> None:
    def inspect_all(self: JITFunction) -> dict[str, Any]:
        return {key: getattr(kernel, name)() for key, kernel in self.overloads.items()}

    inspect_all.__name__ = name
    inspect_all.__doc__ = f"`CompiledKernel.{name}` for each of `overloads`."
    setattr(JITFunction, name, inspect_all)


for _name in vars(Introspection):
    if _name.startswith(("inspect_", "get_")):
        _for_each_variant(_name)

_RUN = JITFunction.run


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a function a kernel, or a helper that kernels can call. The options are `JITFunction`'s."""
    return functools.partial(JITFunction, **options) if fn is None else JITFunction(fn, **options)


def under_decorators(kernel: Any) -> Any:
    """What `autotune`, `heuristics` and the like wrap, which should be a `JITFunction`."""
    while isinstance(kernel, KernelInterface) and not isinstance(kernel, JITFunction):
        kernel = getattr(kernel, "fn", None)
    return kernel
