"""How Dynamo traces `kernel[grid](...)`: as one operator, and never through our own Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.tensor import SymNodeVariable

from tegula.arguments.adapters import adapter_for
from tegula.errors import TegulaError
from tegula.frameworks import torch_patches
from tegula.frameworks.torch.dynamo_graph import DynamoGraph
from tegula.frameworks.torch.effects import Untraceable, layers_of
from tegula.frameworks.torch.guards import guard_of_graph
from tegula.frameworks.torch.launches import TracedLaunch
from tegula.frameworks.torch.templates import FIELDS, assemble
from tegula.tuning import Autotuner


class KernelVariable(variables.UserDefinedObjectVariable):
    """A kernel. All but its launches are traced as for any object."""

    def as_python_constant(self) -> Any:
        return self.value

    def mp_subscript_impl(self, tx: Any, key: VariableTracker) -> VariableTracker:
        return _LauncherVariable(self, key)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> VariableTracker:
        if name == "__getitem__":
            return _LauncherVariable(self, *args)
        if name == "run" and self._has_run():
            return _LauncherVariable(self, None).call_function(tx, args, kwargs)
        return super().call_method(tx, name, args, kwargs)

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        if name == "run" and self._has_run():
            return _LauncherVariable(self, None)
        return super().var_getattr(tx, name)

    def _has_run(self) -> bool:
        return callable(getattr(type(self.value), "run", None))


@torch.compiler.disable
def bind_untraced(kernel: Any, grid: Any) -> Callable[..., Any]:
    """What is called at a graph break."""
    return torch.compiler.disable(kernel.run if grid is None else functools.partial(_launch, kernel, grid))


def _launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel[grid](*args, **kwargs)


class _LauncherVariable(VariableTracker):
    """`kernel[grid]`, or with no grid `kernel.run`."""

    def __init__(self, kernel: KernelVariable, grid: VariableTracker | None, **options: Any) -> None:
        super().__init__(**options)
        self.kernel, self.grid = kernel, grid

    def python_type(self) -> type:
        return functools.partial

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, bind_untraced.__name__))
        codegen(self.kernel)
        codegen(self.grid or variables.ConstantVariable.create(None))
        codegen.call_function(2, False)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        try:
            self._trace(tx, args, dict(kwargs))
        except TegulaError as error:
            # Outside the graph the launch either works, or raises the error that it always does.
            unimplemented(
                gb_type="Tegula launch outside the graph",
                context=repr(self.kernel.value),
                explanation=f"This launch cannot be traced: {error}",
                hints=[
                    "Compile without fullgraph=True, or launch it in a tegula.frameworks.torch.custom_op."
                ],
            )
        return variables.ConstantVariable.create(None)

    def _trace(self, tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]) -> None:
        if problem := torch_patches.version_problem():
            raise Untraceable(problem)
        kernel, grid, guard = self.kernel.value, self.grid, guard_of_graph()
        assert guard is not None
        if grid is None:
            grid, warmup = kwargs.pop("grid", None), kwargs.pop("warmup", None)
            if grid is None or (warmup is not None and warmup.as_python_constant()):
                raise Untraceable("it is a warm-up, which returns a compiled kernel")
        layers, graph = layers_of(kernel), DynamoGraph(tx, guard)
        reader = _Reader(tx, graph)
        is_function = not issubclass(grid.python_type(), (tuple, list, int, torch.SymInt))
        values = [reader.read(each) for each in args], {name: reader.read(x) for name, x in kwargs.items()}
        if reader.adapters and any(map(_shows_arguments, layers)):
            raise Untraceable("its heuristics or hooks need an adapted argument as it was given")
        if is_function and reader.has_descriptor and any(map(_has_config_hooks, layers)):
            code = grid.get_code() if hasattr(grid, "get_code") else None
            if code is None or "block_shape" in code.co_names:
                raise Untraceable("its grid may read a block shape that a hook changes")
        launch = TracedLaunch(graph, kernel, *values, is_function)
        if launch.analysis.has_foreign_addresses:
            raise Untraceable("its kernel takes addresses from a table or a number, and may touch any tensor")
        named = dict(zip(layers[-1].arg_names, args, strict=False)) | kwargs

        def grid_for(added: Mapping[str, Any]) -> Any:
            if not is_function:
                return reader.read(grid)
            arguments = named | {name: _constant(value) for name, value in added.items()}
            items = {variables.ConstantVariable.create(name): each for name, each in arguments.items()}
            return reader.read(grid.call_function(tx, [variables.ConstDictVariable(items, dict)], {}))

        guard.conditions[launch.add_to_graph(grid_for)] = launch.analysis.holds
        for kind, convert in reader.adapters.items():
            guard.conditions[kind] = lambda kind=kind, convert=convert: adapter_for(kind) is convert  # type: ignore[misc]


def _has_config_hooks(layer: Any) -> bool:
    return isinstance(layer, Autotuner) and any(config.pre_hook for config in layer.configs)


def _shows_arguments(layer: Any) -> bool:
    """Whether it passes a launch's arguments to functions of the user's."""
    names = "values early_config_prune perf_model reference pre_run_hooks launch_metadata"
    if isinstance(layer, Autotuner) and (layer.own_hook("pre_hook") or layer.own_hook("post_hook")):
        return True
    return _has_config_hooks(layer) or any(getattr(layer, name, None) for name in names.split())


def _constant(value: Any) -> VariableTracker:
    if variables.ConstantVariable.is_literal(value):
        return variables.ConstantVariable.create(value)
    return variables.UserDefinedObjectVariable(value)


class _Reader:
    """From Dynamo's variables to the arguments that they stand for, with nodes for tensors and sizes."""

    def __init__(self, tx: Any, graph: DynamoGraph) -> None:
        self._tx, self._graph = tx, graph
        self.adapters: dict[type, Callable[[Any], Any]] = {}
        self.has_descriptor = False

    def read(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, (variables.NumpyNdarrayVariable, variables.UnspecializedPythonVariable)):
            raise Untraceable("an argument is one of NumPy's, or a random number")
        if isinstance(variable, (variables.TensorVariable, SymNodeVariable)):
            return self._graph.node_of(variable)
        kind = variable.python_type()
        if kind in FIELDS and not isinstance(variable, variables.ConstantVariable):
            self.has_descriptor |= "block_shape" in FIELDS[kind]
            return assemble(kind, [self.read(variable.var_getattr(self._tx, name)) for name in FIELDS[kind]])
        if (convert := adapter_for(kind)) is not None:
            self.adapters[kind] = convert
            return self.read(VariableTracker.build(self._tx, convert).call_function(self._tx, [variable], {}))
        if issubclass(kind, (tuple, list)):
            items = [self.read(item) for item in variable.unpack_var_sequence(self._tx)]
            return assemble(tuple if kind is torch.Size else kind, items)
        if isinstance(variable, variables.UserDefinedObjectVariable) and variable.source is not None:
            if self._tx.output.side_effects.has_pending_mutation(variable):
                raise Untraceable(f"an argument is a {kind.__name__} that the function has changed")
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            return variable.value
        if not variable.is_python_constant():
            raise Untraceable(f"an argument is a {kind.__name__} that the function has made")
        return variable.guard_as_python_constant()
