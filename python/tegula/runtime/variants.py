"""The compiled variants of one jit function in this process."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from tegula import compiler, hooks, settings
from tegula.arguments.binding import specialization_key
from tegula.arguments.placement import Placement
from tegula.backends.interface import Options
from tegula.errors import ArgumentError
from tegula.frontend.dependencies import Dependencies
from tegula.frontend.signature import Signature, show_argument
from tegula.runtime.background import CompileJob, FutureKernel, active_mode
from tegula.targets import Target

if TYPE_CHECKING:
    from tegula.compiler import ASTSource, CompiledKernel
    from tegula.runtime.jit import JITFunction


class Variant(NamedTuple):
    kernel: CompiledKernel
    dependencies: Dependencies


class JitFunctionInfo(NamedTuple):
    """What a compile hook is told of the function."""

    module: str
    name: str
    jit_function: JITFunction


def variant_name(dependencies: Dependencies, target: Target, options: Options) -> str:
    return f"{dependencies.digest}-{target}-{options}"


class Variants:
    def __init__(self, function: JITFunction) -> None:
        self._function = function
        self._compiled: dict[Any, Variant] = {}
        self.view: Any = None
        """What the alias shows of them as `device_caches`."""

    def kernels(self) -> list[CompiledKernel]:
        return [variant.kernel for variant in list(self._compiled.values())]

    def clear(self) -> None:
        self._compiled.clear()

    def by_name(self) -> dict[str, CompiledKernel]:
        """Each under the `key` that its compile hooks were given."""
        pairs = list(self._compiled.items())
        return {variant_name(each.dependencies, *key[:2]): each.kernel for key, each in pairs}

    def remove(self, kernel: CompiledKernel) -> None:
        self._compiled = {
            key: each for key, each in list(self._compiled.items()) if each.kernel is not kernel
        }

    def _key(self, signature: Signature, target: Target, options: Options) -> Any:
        ambient = settings.cpu_features, settings.override_dir, settings.dump_dir, settings.ir_locations
        tools = settings.ptxas_path, settings.libdevice_path
        parts = specialization_key(tuple(signature.values()))
        return target, options, parts, ambient, tools, tuple(hooks.edit_stages.calls)

    def find(self, signature: Signature, target: Target, options: Options) -> Variant | None:
        try:
            found = self._compiled.get(self._key(signature, target, options))
        except TypeError as error:
            name = next((name for name, each in signature.items() if not _is_hashable(each)), "?")
            raise ArgumentError(
                f"argument `{name}` of {self._function.__name__} cannot be a constexpr: {error}"
            ) from None
        return None if found is None or found.dependencies.changed() else found

    def find_or_compile(
        self, signature: Signature, placement: Placement, options: Options
    ) -> CompiledKernel | None:
        found = self.find(signature, placement.target, options)
        return found.kernel if found else self.compile(signature, placement, options, is_warmup=False)

    def compile(self, signature: Signature, placement: Placement, options: Options, is_warmup: bool) -> Any:
        """The kernel, a `FutureKernel` for a warm-up in the background, or None if a hook says not to."""
        source, target = compiler.ASTSource(self._function, signature), placement.target
        key, dependencies = self._key(signature, target, options), source.dependencies()
        if settings.log_recompiles and self._compiled:
            reasons = "; ".join(self._differences(signature, target, options))
            print(f"tegula: compiling {self._function.__name__} again: {reasons}", file=sys.stderr)
        hooked = hooks.before_compile or hooks.after_compile
        event = self._describe(source, dependencies, placement, options, is_warmup) if hooked else {}
        if hooks.before_compile(**event):
            return None

        def finish(kernel: CompiledKernel) -> CompiledKernel:
            kernel.src, kernel.signature = (
                source,
                source.arguments,
            )  # Another process returns copies of these.
            self._compiled[key] = Variant(kernel, dependencies)
            hooks.after_compile(**event)
            return kernel

        mode = active_mode.get()
        if mode is None:
            return finish(compiler.compile(source, target, options))
        job = CompileJob(source, target, options)
        future: FutureKernel = mode.submit((self._function, key, dependencies.digest), job, finish)
        return future if is_warmup else future.result()

    def _differences(self, signature: Signature, target: Target, options: Options) -> list[str]:
        """How a variant differs from the nearest one that was compiled."""
        candidates = []
        for kernel, dependencies in list(self._compiled.values()):
            before = {"the target": kernel.metadata.target.backend, **vars(kernel.metadata.options)}
            now = {"the target": target.backend, **vars(options)}
            before |= {f"`{name}`": show_argument(each) for name, each in kernel.signature.items()}
            now |= {f"`{name}`": show_argument(each) for name, each in signature.items()}
            changes = [
                f"{name} was {before[name]}, and is {now[name]}" for name in now if now[name] != before[name]
            ]
            for watch in dependencies.watches:
                if not watch.holds():
                    what = (
                        "source" if watch.name == "lines" else f"`{watch.name}`" if watch.name else "a value"
                    )
                    changes.append(f"{what} that it reads has changed")
            candidates.append(changes or ["the architecture, a setting or a hook is different"])
        return min(reversed(candidates), key=len)

    def _describe(
        self,
        source: ASTSource,
        dependencies: Dependencies,
        placement: Placement,
        options: Options,
        is_warmup: bool,
    ) -> dict[str, Any]:
        from tegula.compiler.serialization import encode_specialization

        function = self._function
        key = variant_name(dependencies, placement.target, options)
        details = vars(options) | {
            "key": key,
            "signature": source.signature,
            "constants": source.constants,
            "configs": [
                {path: [list(fact) for fact in facts.items()] for path, facts in source.attrs.items()}
            ],
            "target": placement.target,
            "device": placement.device,
            "specialization_data": encode_specialization(
                function, source.arguments, placement.target, options
            ),
            "is_warmup": is_warmup,
        }
        shown = ", ".join(f"{name}: {show_argument(each)}" for name, each in source.arguments.items())
        return {
            "key": key,
            "repr": f"{function.__qualname__}[{placement.target}, num_warps={options.num_warps}]({shown})",
            "fn": JitFunctionInfo(function.__module__, function.__qualname__, function),
            "compile": details,
            "is_manual_warmup": is_warmup,
            "already_compiled": False,
        }

    def preload(self, data: str | bytes) -> Any:
        from tegula.compiler.serialization import decode_specialization

        signature, target, options = decode_specialization(self._function, data)
        options = Options.resolve(vars(options))
        found = self.find(signature, target, options)
        return found.kernel if found else self.compile(signature, Placement(target), options, is_warmup=True)


def _is_hashable(argument: Any) -> bool:
    try:
        hash(specialization_key(argument))
    except TypeError:
        return False
    return True
