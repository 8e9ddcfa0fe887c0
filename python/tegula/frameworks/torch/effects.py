"""What a launch may write, worked out while PyTorch traces it and its tensors hold no data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from tegula import settings
from tegula.backends.interface import OPTION_NAMES
from tegula.errors import LaunchError, TegulaError
from tegula.frameworks.torch.templates import (
    SYMBOLIC_NUMBERS,
    Arguments,
    Values,
    hint_of,
    leaves_of,
    map_leaves,
)
from tegula.frontend.dependencies import Dependencies
from tegula.runtime import JITFunction, MockTensor
from tegula.tuning import Autotuner, Config, Heuristics


class Untraceable(LaunchError):
    """A launch that cannot be a node of a graph. Dynamo then runs it between two graphs."""


class LaunchEffects(NamedTuple):
    written: frozenset[int]
    """Positions among the launch's tensors."""
    choices: tuple[dict[str, Any], ...]
    """For each way in which the kernel's decorators may complete the launch, the keywords that they add."""


def layers_of(kernel: Any) -> list[Any]:
    """A kernel's decorators, outermost first, and then its jit function."""
    if isinstance(kernel, (Autotuner, Heuristics)):
        return [kernel, *layers_of(kernel.fn)]
    if not isinstance(kernel, JITFunction):
        raise Untraceable(f"a {type(kernel).__name__} is not made by jit, autotune or heuristics")
    return [kernel]


def is_constant(function: JITFunction, name: str) -> bool:
    """Whether the argument or option `name` is compiled in."""
    return name not in function.arg_names or function.params[function.arg_names.index(name)].is_constexpr


def specialize(value: Any) -> Any:
    """`value` with plain numbers. The graph is traced again for others."""
    return map_leaves(lambda leaf: guard_scalar(leaf) if isinstance(leaf, SYMBOLIC_NUMBERS) else leaf, value)


class _Mock(MockTensor):
    def __init__(self, tensor: torch.Tensor) -> None:
        # A model for a GPU can be exported where there is none.
        super().__init__(tensor.dtype, device=tensor.device if torch.cuda.is_available() else "cpu")
        self.tensor = tensor


def _stand_in(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Mock(leaf)
    # A kernel is specialised on an argument that equals 1, and may then do less.
    return specialize(leaf) if isinstance(leaf, torch.SymInt) and hint_of(leaf) == 1 else hint_of(leaf)


def _configs(tuner: Autotuner, named: dict[str, Any], kwargs: dict[str, Any]) -> list[Config]:
    """All that the tuner may choose, with those that a pruner makes up."""
    configs = [*tuner.configs, *tuner.cache.values()]
    if tuner.early_config_prune or type(tuner).prune_configs is not Autotuner.prune_configs:
        tuner.nargs = named
        with contextlib.suppress(Exception):  # It may need data. The launch itself reports any other cause.
            configs += tuner.prune_configs({"grid": None, "warmup": False} | kwargs)
        tuner.nargs = None
    return list(dict.fromkeys(configs))


class Analysis:
    """`effects`, and a quick test that they still hold. `examples` are fake tensors and symbolic numbers."""

    def __init__(self, kernel: Any, arguments: Arguments, examples: Values, has_grid_function: bool) -> None:
        self._layers, self._arguments = layers_of(kernel), arguments
        self._has_grid_function = has_grid_function
        self.has_foreign_addresses = False
        """Whether the kernel may reach memory that is none of its arguments'."""
        self.additions: list[dict[str, Any]] = []
        """The keywords that the decorators add, for each way that compiles."""
        layouts = [(each.shape, each.stride(), each.dtype, each.device) for each in examples.tensors]
        self._hints = Values(*map_leaves(hint_of, [layouts, examples.integers, examples.floats]))
        self._watch()
        mode = torch._guards.detect_fake_mode(examples.tensors) or FakeTensorMode()
        self.effects = self._find(examples._replace(tensors=layouts), mode)

    def _watch(self) -> None:
        rules = [
            rule for each in self._layers if isinstance(each, Heuristics) for rule in each.values.values()
        ]
        self.dependencies = Dependencies(self._layers[-1], *self._arguments.constants, *rules)
        self._configs = [(each, list(each.configs)) for each in self._layers if isinstance(each, Autotuner)]
        self._revision = settings.revision

    def holds(self) -> bool:
        """A changed global, helper or setting needs a new graph only if it changes the effects."""
        same_configs = all(tuner.configs == configs for tuner, configs in self._configs)
        if same_configs and self._revision is settings.revision and not self.dependencies.changed():
            return True
        had_foreign_addresses = self.has_foreign_addresses
        try:
            now = self._find(self._hints, FakeTensorMode())
        except TegulaError:
            return False  # Tracing again reports it.
        is_same = now == self.effects and self.has_foreign_addresses == had_foreign_addresses
        self.has_foreign_addresses = had_foreign_addresses
        if is_same:
            self._watch()
        return is_same

    def _find(self, examples: Values, mode: FakeTensorMode) -> LaunchEffects:
        """Heuristics and hooks get tensors of their own, so that nothing they do reaches the graph."""
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), mode:
            tensors = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype, device in examples.tensors
            ]
            args, kwargs = self._arguments.fill(examples._replace(tensors=tensors))
            named = dict(zip(self._layers[-1].arg_names, args, strict=False))
            written: list[Any] = []
            choices: list[dict[str, Any]] = []
            errors: list[TegulaError] = []
            function, self.additions = self._layers[-1], []
            for complete in self._completions(self._layers, named, kwargs, written):
                added = {
                    name: value for name, value in complete.items() if value is not kwargs.get(name, self)
                }
                try:
                    written += self._written(args, complete)
                    self.additions.append(
                        {
                            name: specialize(x) if is_constant(function, name) else x
                            for name, x in added.items()
                        }
                    )
                except TegulaError as error:  # The tuner skips such a config.
                    errors.append(error)
                if self._has_grid_function:
                    choices.append({name: specialize(value) for name, value in added.items()})
                else:
                    choices.append({})
        if len(errors) == len(choices):
            raise errors[0]
        positions = (
            position
            for position, tensor in enumerate(tensors)
            if tensor._version or any(torch._C._is_alias_of(tensor, each) for each in written)
        )
        return LaunchEffects(frozenset(positions), tuple(map(_without_tensors, choices)))

    def _completions(
        self, layers: Sequence[Any], named: dict[str, Any], kwargs: dict[str, Any], written: list[Any]
    ) -> Iterator[dict[str, Any]]:
        """Each set of keywords that may reach the jit function. What the tuner zeroes goes in `written`."""
        layer, *inner = layers
        if isinstance(layer, Heuristics):
            with _reading_no_data(layer):
                complete = layer.complete(tuple(named.values()), dict(kwargs))
            yield from self._completions(inner, named, complete, written)
        elif isinstance(layer, Autotuner):
            zeroed = leaves_of([(named | kwargs).get(name) for name in layer.reset_to_zero])
            written += [each for each in zeroed if isinstance(each, torch.Tensor)]
            options = {name: value for name, value in kwargs.items() if name in OPTION_NAMES}
            for config in _configs(layer, named, kwargs):
                complete = kwargs | config.all_kwargs() | options
                if config.pre_hook is not None:
                    with _reading_no_data(layer):
                        config.pre_hook(named | complete)
                yield from self._completions(inner, named, complete, written)
        else:
            yield kwargs

    def _written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        function = self._layers[-1]
        keywords = {
            name: specialize(value) if is_constant(function, name) else map_leaves(_stand_in, value)
            for name, value in kwargs.items()
        }
        plan = function.plan(*map_leaves(_stand_in, args), **keywords)
        buffers = plan.buffers
        if other := next((name for name, each in buffers.items() if not isinstance(each.owner, _Mock)), None):
            raise Untraceable(f"argument `{other}` of {function.__name__} is an array, but no tensor")
        parameters, has_foreign_addresses = plan.effects()
        self.has_foreign_addresses |= has_foreign_addresses
        return [
            buffers[each.name].owner.tensor for each in parameters if each.written and each.name in buffers
        ]


def _without_tensors(keywords: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in keywords.items()
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves_of(value))
    }


@contextlib.contextmanager
def _reading_no_data(kernel: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Untraceable(
            f"a heuristic or a hook of {kernel.__name__} failed on tensors without data: {error!r}"
        ) from None
