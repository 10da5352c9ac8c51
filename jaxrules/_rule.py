"""`Rule`: turns a forward and a backward function into an op. The only user of `custom_vjp`."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrules import _declaration as declaration
from jaxrules._declaration import OUTPUT, SHAPE_SUFFIX
from jaxrules._dtypes import at_least_float32, cast, is_float, promoted_float
from jaxrules._sharding import mesh_of, vary_like, vary_over, with_auto_axes
from jaxrules._validation import describe

Arrays = dict[str, Any]
SCOPE_PREFIX = "jaxrules."

# Every live rule by the `jax.named_scope` that it runs in, which is how a jaxpr shows it.
rules_by_scope: "weakref.WeakValueDictionary[str, Rule]" = weakref.WeakValueDictionary()
_redeclarations = itertools.count(2)


@dataclass(frozen=True)
class Call:
    """What is fixed about one call of a rule while it is traced."""

    option_items: tuple[tuple[str, Any], ...]
    type_items: tuple[tuple[str, Any], ...]
    compute_dtype: np.dtype
    output_dtype: Any

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.option_items)

    @property
    def types(self) -> dict[str, Any]:
        """The shape, dtype and sharding of each input that is not None."""
        return dict(self.type_items)


class Rule:
    """An op declared by its forward and its backward.

    `forward` takes arrays by position and fixed options by keyword only. It returns the output
    (an array or a tuple of them), optionally with a dict of statistics to keep.

    `backward` takes the cotangent, and then names what it needs, which is all that gets saved:
    any input, the output as `y`, any statistic, or an input's shape as `<input>_shape`. It may
    take options too. It returns one gradient for each input that is not a constant.

    The rule does the rest. It widens half precision and integers, rounds each result once, sums
    broadcast gradients back to their arguments' shapes, and gives them their dtype and sharding.

    Args:
        forward: Computes the output.
        backward: Computes the gradients.
        name: Used in errors and reports. By default `forward`'s name, less `_forward`.
        reference: The same function in plain JAX, for `check` to differentiate.
        textbook: A second backward, in the form that books print, if `backward` rearranges it.
        notes: Conventions that a reader should know, such as the gradient at a kink.
        constants: Names of inputs that have no gradient, such as labels and masks. They arrive
            as they were passed. Differentiating with respect to one raises.
        output_dtype: The output's dtype, or a function from the other inputs to it. A tuple gives
            one for each output. By default JAX's promotion, to a float.
        widen: Whether half-precision arrays arrive as float32. Turn it off for matrix products,
            and accumulate with `preferred_element_type` instead.

    Examples:
        >>> def mul_add_forward(x, scale, shift):
        ...     y = x * scale + shift
        ...     return y
        >>> def mul_add_backward(dy, x, scale):
        ...     dx, dscale, dshift = dy * scale, dy * x, dy
        ...     return dx, dscale, dshift
        >>> mul_add = jaxrules.Rule(mul_add_forward, mul_add_backward)
        >>> print(jax.grad(lambda scale: mul_add(jnp.arange(4), scale, 1.0).sum())(2.0))
        6.0
    """

    # Options that choose how a subclass runs the passes, and that `forward` does not see.
    _backend_options: tuple[str, ...] = ()

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        *,
        name: str | None = None,
        reference: Callable[..., Any] | None = None,
        textbook: Callable[..., Any] | None = None,
        notes: str = "",
        constants: Iterable[str] = (),
        output_dtype: Any = promoted_float,
        widen: bool = True,
    ) -> None:
        self.name = name or getattr(forward, "__name__", "rule").removesuffix("_forward")
        declaration.check_settings(self.name, reference, notes)
        self.forward = forward
        self.backward = backward
        self.reference = reference
        self.textbook = textbook
        self.notes = inspect.cleandoc(notes)
        self.constants = declaration.constant_names(self.name, constants)
        self._widen = widen

        self._forward_names = declaration.parameters_of(self.name, "forward", forward)
        self._backward_names = self._read_backward("backward", backward)
        if textbook is not None:
            self._read_backward("textbook", textbook)
        self._inputs = self._forward_names.arrays
        self._differentiable = tuple(n for n in self._inputs if n not in self.constants)
        self._output_dtype = declaration.dtype_function(
            self.name, output_dtype, self._differentiable
        )
        self._shapes = {name + SHAPE_SUFFIX: name for name in self._inputs}
        self._saved = tuple(n for n in self._backward_names.arrays[1:] if n not in self._shapes)
        self._signature = inspect.signature(forward)

        self._scope = SCOPE_PREFIX + "".join(c if c.isalnum() else "_" for c in self.name)
        if self._scope in rules_by_scope:
            self._scope += f".{next(_redeclarations)}"
        rules_by_scope[self._scope] = self

        self._custom_vjp = jax.custom_vjp(self._primal, nondiff_argnums=(0,))
        self._custom_vjp.defvjp(self._primal_and_saved, self._cotangents)
        self._jitted = jax.jit(_named(self._trace, self.name), static_argnums=0)
        # The library's own rules are entered through a function that validates the arguments.
        self._op: Callable[..., Any] = self._apply

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the op."""
        return self._op(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return self._signature if self._op == self._apply else inspect.signature(self._op)

    def _read_backward(self, role: str, function: Callable[..., Any]) -> declaration.Parameters:
        names = declaration.parameters_of(self.name, role, function)
        declaration.check_names(self.name, role, self._forward_names, names, self.constants)
        return names

    # From a call to the custom_vjp.

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Run the rule on `forward`'s own arguments."""
        backend = tuple((name, kwargs.pop(name)) for name in self._backend_options)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        inputs = [
            declaration.as_input(self.name, n, given[n], self.constants) for n in self._inputs
        ]
        if all(given[name] is None for name in self._differentiable):
            raise TypeError(f"{self.name}: `{self._differentiable[0]}` must be an array, got None")
        options = tuple((n, self._as_option(n, given[n])) for n in self._forward_names.options)
        with jax.named_scope(self._scope):
            return self._jitted(options + backend, *inputs)

    def _as_option(self, name: str, value: Any) -> Any:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{self.name}: the option `{name}` must be hashable and fixed at compile time, "
                f"got {describe(value)}. To pass an array, declare it before the `*` in forward"
            ) from None
        return value

    def _trace(self, options: tuple[tuple[str, Any], ...], *arrays: Array | None) -> Any:
        inputs: Arrays = vary_like(dict(zip(self._inputs, arrays, strict=True)))
        for name in self.constants:
            if is_float(inputs[name]):
                inputs[name] = _refuse_gradient(self.name, name, inputs[name])
        call = self._describe(inputs, dict(options))
        if not any(jnp.issubdtype(d, jnp.floating) for d in jax.tree.leaves(call.output_dtype)):
            return self._call_forward(call, inputs)[0]  # integers that stay integers, exactly
        return self._custom_vjp(call, *(inputs[name] for name in self._inputs))

    def _describe(self, inputs: Arrays, options: Mapping[str, Any]) -> Call:
        data = [inputs.get(name) for name in self._differentiable]
        types = tuple((name, jax.typeof(x)) for name, x in inputs.items() if x is not None)
        dtype = at_least_float32(*data) if self._widen else promoted_float(*data)
        return Call(tuple(options.items()), types, dtype, self._output_dtype(*data))

    # The three functions that custom_vjp is given.

    def _primal(self, call: Call, *arrays: Array | None) -> Any:
        return self._primal_and_saved(call, *arrays)[0]

    def _primal_and_saved(self, call: Call, *arrays: Array | None) -> tuple[Any, Arrays]:
        y, saved = self._forward_pass(call, dict(zip(self._inputs, arrays, strict=True)))
        return _batched_together(y, arrays), saved

    def _cotangents(self, call: Call, saved: Arrays, dy: Any) -> tuple[Array | None, ...]:
        if self._widen:
            # Or XLA shares the forward's intermediates, such as a float32 copy of the input, and
            # so keeps them alive until now. Scalars stay visible, to be folded as constants.
            saved = saved | lax.optimization_barrier(
                {n: x for n, x in saved.items() if _holds_data(x)}
            )
        gradients = self._backward_pass(call, dy, saved)
        return tuple(gradients.get(name) for name in self._inputs)

    # The two passes over whole arrays. Fast paths override these.

    def _forward_pass(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        """The rounded output, and what to save."""
        y, statistics = self._evaluate_forward(call, inputs)
        return y, self._select_saved(inputs, y, statistics)

    def _backward_pass(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        """Each floating input's gradient, with its shape, dtype and sharding."""
        types = self._gradient_types(call)

        def run(dy: Any, saved: Arrays) -> Arrays:
            return self._project(call, self._evaluate_backward(call, dy, saved))

        # The compiler lays out the backward, so that formulas need no sharding annotations.
        specs = {name: each.to_ct_aval().sharding.spec for name, each in types.items()}
        return with_auto_axes(run, mesh_of(dy, saved), specs)(dy, saved)

    # The declared functions on whole arrays or on a tile, and the chores around them.

    def _evaluate_forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        """The rounded output, and the statistics."""
        try:
            y, statistics = self._call_forward(call, self._widened(call, inputs))
        except (TypeError, ValueError, IndexError) as error:
            self._note_promotions(error, inputs)
            raise
        rounded = jax.tree.map(cast, y, declaration.output_dtypes(self.name, y, call.output_dtype))
        # A statistic that is one of the outputs is that array, not a wider copy of it.
        outputs = dict(zip(map(id, jax.tree.leaves(y)), jax.tree.leaves(rounded), strict=True))
        return rounded, {name: outputs.get(id(x), x) for name, x in statistics.items()}

    def _call_forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        options = {name: call.options[name] for name in self._forward_names.options}
        with jax.numpy_rank_promotion("allow"), declaration.with_advice(self.name, "forward"):
            result = self.forward(*(inputs[name] for name in self._inputs), **options)
        return declaration.split_result(self.name, result, self._inputs)

    def _select_saved(self, inputs: Arrays, y: Any, statistics: Arrays) -> Arrays:
        available = {OUTPUT: y} | inputs | statistics  # an input may itself be named y
        declaration.check_saved(self.name, self._saved, available)
        return {name: available[name] for name in self._saved}

    def _evaluate_backward(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        """The gradients as `backward` returns them: not yet summed back or rounded."""
        cotangent, *wanted = self._backward_names.arrays
        values = self._widened(call, saved | {cotangent: dy})
        shapes = {name: each.shape for name, each in call.types.items()}
        values |= {key: shapes.get(name) for key, name in self._shapes.items() if key in wanted}
        options = {name: call.options[name] for name in self._backward_names.options}
        with jax.numpy_rank_promotion("allow"), declaration.with_advice(self.name, "backward", dy):
            result = self.backward(*(values[name] for name in (cotangent, *wanted)), **options)
        return declaration.name_gradients(self.name, result, self._differentiable)

    def _gradient_types(self, call: Call) -> dict[str, Any]:
        types = call.types
        return {name: types[name] for name in self._differentiable if is_float(types.get(name))}

    def _project(self, call: Call, gradients: Arrays) -> Arrays:
        projected = {}
        for name, type_ in self._gradient_types(call).items():
            declaration.check_gradient(self.name, name, gradients[name], type_.shape)
            gradient = sum_to_shape(gradients[name], type_.shape).astype(type_.dtype)
            projected[name] = vary_over(gradient, type_.manual_axis_type.varying)
        return projected

    def _widened(self, call: Call, values: Arrays) -> Arrays:
        def prepare(name: str, x: Array) -> Array:
            if is_float(x):
                return cast(x, call.compute_dtype) if self._widen or x.weak_type else x
            return cast(x, call.compute_dtype) if name in self._differentiable else x

        return {
            name: value if name in self.constants else jax.tree.map(partial(prepare, name), value)
            for name, value in values.items()
        }

    def _note_promotions(self, error: Exception, inputs: Arrays) -> None:
        for name in self._differentiable:
            if inputs[name] is not None and not is_float(inputs[name]):
                error.add_note(
                    f"{self.name}: `{name}` came as {inputs[name].dtype} and was promoted to a "
                    f"float. If it is an index or a mask, declare constants=('{name}',)."
                )


def sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting: an entry that was used many times gets the sum of its shares."""
    added = gradient.ndim - len(shape)
    stretched = [added + i for i, size in enumerate(shape) if size != gradient.shape[added + i]]
    if not added and not stretched:
        return gradient
    return jnp.sum(gradient, (*range(added), *stretched)).reshape(shape)


def _holds_data(saved: Any) -> bool:
    return any(is_float(x) and x.ndim > 0 for x in jax.tree.leaves(saved))


def _batched_together(y: Any, inputs: tuple[Array | None, ...]) -> Any:
    """Make each of several outputs depend on every input, in a way that XLA optimizes out.

    Under `vmap`, JAX counts an unbatched output's cotangent once per example.
    """
    if not isinstance(y, tuple):
        return y
    data = [jax.random.key_data(x) if declaration.is_key(x) else x for x in inputs if x is not None]
    link = jnp.stack([jnp.any(x) for x in data]).any()
    return tuple(jnp.where(link, each, each) for each in y)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _refuse_gradient(op: str, name: str, x: Array) -> Array:
    return x


@_refuse_gradient.defjvp
def _raise_no_gradient(op: str, name: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        f"{op}: `{name}` has no gradient, but one was asked for. "
        f"Pass jax.lax.stop_gradient({name}) to treat it as a constant"
    )


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        return function(*args)

    wrapper.__name__ = wrapper.__qualname__ = name
    return wrapper
