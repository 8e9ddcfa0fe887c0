"""The signatures of `tensor`'s methods, for editors and type checkers. Nothing imports this at run time.

Each is the function of the same name in `tl`, marked `@method`. A test keeps the two in step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tegula.language.dtypes import dtype as DType

if TYPE_CHECKING:
    from tegula.language.tiles import MaybeScalar, tensor


# mypy: disable-error-code="empty-body"
class TensorMethods:
    def abs(self) -> MaybeScalar:
        """The magnitude of each element."""

    def advance(self, offsets: Any) -> Any:
        """The block pointer `base`, moved by `offsets`. The original stays where it is."""

    def argmax(self, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> MaybeScalar:
        """The lowest index of the element that `max` gives."""

    def argmin(self, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> MaybeScalar:
        """The lowest index of the element that `min` gives."""

    def associative_scan(self, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
        """Inclusive prefixes of a tile, or a tuple of tiles, under an associative jit function."""

    def atomic_add(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically adds `val` to each cell where `mask` is true, and returns the old values."""

    def atomic_and(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically ands `val` into each cell where `mask` is true, and returns the old values."""

    def atomic_cas(self, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> MaybeScalar:
        """Atomically writes `val` to each cell that has the bits of `cmp`, and returns the old values."""

    def atomic_load(self, mask: Any = None, sem: str | None = None, scope: str | None = None) -> MaybeScalar:
        """Reads atomically, with "acquire" (the default) or "relaxed" order. Masked-off lanes give zero."""

    def atomic_max(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically raises each cell to at least `val` where `mask` is true, and returns the old values."""

    def atomic_min(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically lowers each cell to at most `val` where `mask` is true, and returns the old values."""

    def atomic_or(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically ors `val` into each cell where `mask` is true, and returns the old values."""

    def atomic_poll(
        self, expected_value: Any, sem: str | None = None, scope: str | None = None, timeout_ns: Any = None
    ) -> MaybeScalar:
        """Waits until each cell has held `expected_value`, and tells which did before the timeout."""

    def atomic_store(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> None:
        """Writes atomically, with "release" (the default) or "relaxed" order."""

    def atomic_xchg(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically writes `val` to each cell where `mask` is true, and returns the old values."""

    def atomic_xor(
        self, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> MaybeScalar:
        """Atomically xors `val` into each cell where `mask` is true, and returns the old values."""

    def broadcast_to(self, *shape: Any) -> tensor | Any:
        """Repeats `input` along new leading axes and along its axes of size 1."""

    def cast(
        self, dtype: DType, fp_downcast_rounding: str | None = None, bitcast: bool = False
    ) -> MaybeScalar:
        """Converts to `dtype`, or with `bitcast` reads the same bits as `dtype`."""

    def cdiv(self, div: Any) -> Any:
        """The ceiling of `x / div`, for every sign. It also works outside kernels."""

    def ceil(self) -> MaybeScalar:
        """The ceiling of each element."""

    def cos(self) -> MaybeScalar:
        """The cosine of each element."""

    def cumprod(self, axis: int = 0, reverse: bool = False, dtype: DType | None = None) -> tensor | Any:
        """The running product, in the same types as `cumsum`."""

    def cumsum(self, axis: int = 0, reverse: bool = False, dtype: DType | None = None) -> tensor | Any:
        """The running sum. Integers under 32 bits widen to 32, and small floats add in fp32."""

    def erf(self) -> MaybeScalar:
        """The error function of each element."""

    def exp(self) -> MaybeScalar:
        """e to the power of each element."""

    def exp2(self) -> MaybeScalar:
        """2 to the power of each element."""

    def expand_dims(self, axis: Any) -> tensor | Any:
        """Inserts axes of size 1, at positions counted in the result."""

    def flip(self, dim: int | None = None) -> tensor | Any:
        """Reverses `dim`, by default the last axis."""

    def floor(self) -> MaybeScalar:
        """The floor of each element."""

    def gather(self, index: Any, axis: int) -> tensor | Any:
        """Picks along `axis`: for axis 1, `result[i, j] = src[i, index[i, j]]`. The other axes broadcast."""

    def histogram(self, num_bins: int, mask: Any = None) -> tensor | Any:
        """How many elements equal 0, 1, 2 and so on. Others, and those where `mask` is false, are dropped."""

    def item(self) -> MaybeScalar:
        """The only element of a tile, as a scalar."""

    def log(self) -> MaybeScalar:
        """The natural logarithm of each element."""

    def log2(self) -> MaybeScalar:
        """The base-2 logarithm of each element."""

    def max(
        self,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        """The largest element along `axis`, skipping NaN. Types under 32 bits widen to 32."""

    def min(
        self,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        """The smallest element along `axis`, skipping NaN. Types under 32 bits widen to 32."""

    def permute(self, *dims: Any) -> tensor | Any:
        """Axis `i` of the result is axis `dims[i]` of `input`."""

    def ravel(self, can_reorder: bool = False) -> tensor | Any:
        """The elements along one axis."""

    def reduce(self, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
        """Combines a tile, or a tuple of tiles, along `axis` with a jit function, in any order."""

    def reduce_or(self, axis: int | None, keep_dims: bool = False) -> MaybeScalar:
        """The bitwise or of the integers along `axis`."""

    def reshape(self, *shape: Any, can_reorder: bool = False) -> tensor | Any:
        """The same elements in another shape. Their row-major order is always kept."""

    def rsqrt(self) -> MaybeScalar:
        """The reciprocal square root of each element."""

    def sigmoid(self) -> MaybeScalar:
        """`1 / (1 + exp(-x))`."""

    def sin(self) -> MaybeScalar:
        """The sine of each element."""

    def softmax(
        self, dim: int | None = None, *, keep_dims: bool | None = None, ieee_rounding: bool = False
    ) -> tensor | Any:
        """The softmax along `dim`, by default the first axis."""

    def sort(self, dim: int | None = None, descending: bool = False) -> tensor | Any:
        """Sorts along `dim`, by default the last axis. NaN counts as the largest value."""

    def split(self) -> tuple[tensor | Any, tensor | Any]:
        """The inverse of `join`."""

    def sqrt(self) -> MaybeScalar:
        """The square root (approximate on NVIDIA) of each element."""

    def sqrt_rn(self) -> MaybeScalar:
        """The correctly rounded square root."""

    def squeeze(self, dim: int) -> tensor | Any:
        """Removes an axis of size 1."""

    def store(
        self,
        value: Any,
        mask: Any = None,
        boundary_check: Any = (),
        cache_modifier: str = "",
        eviction_policy: str = "",
    ) -> None:
        """Writes `value`, converted to the pointer's type, wherever `mask` is true."""

    def sum(
        self, axis: int | None = None, keep_dims: bool = False, dtype: DType | None = None
    ) -> MaybeScalar:
        """The sum along `axis`. Integers under 32 bits widen to 32, and small floats add in fp32."""

    def to(self, dtype: DType, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> MaybeScalar:
        """Converts to `dtype`, or with `bitcast` reads the same bits as `dtype`."""

    def trans(self, *dims: Any) -> tensor | Any:
        """Like `permute`; with no `dims`, swaps the last two axes."""

    def unsqueeze(self, dim: int) -> tensor | Any:
        """Inserts an axis of size 1."""

    def view(self, *shape: Any) -> tensor | Any:
        """Another name for `reshape`."""

    def xor_sum(self, axis: int | None = None, keep_dims: bool = False) -> MaybeScalar:
        """The exclusive or of the integers along `axis`."""
