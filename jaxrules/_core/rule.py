"""`Rule`: the public face of an op."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from jaxrules._core.declaration import Declaration
from jaxrules._core.dtypes import promoted_float
from jaxrules._core.op import Op
from jaxrules._core.tiling import Tiling


def _declared(name: str) -> Any:
    """An attribute that is the declaration's."""
    return property(
        lambda rule: getattr(rule._op.declaration, name),
        lambda rule, value: rule._op.redeclare(**{name: value}),
    )


class Rule:
    """A differentiable op, declared by a forward and a backward function.

    **`forward`** takes its inputs by position, and its options as keyword-only arguments. An input
    is an array, a pytree of arrays, or None. Options must be hashable, and each new value compiles
    again, even `2.0` after `2`. It returns an array or a tuple of arrays, optionally followed by a
    dict of statistics, which are intermediate values that `backward` may use.

    **`backward`** takes the output's gradient `dy` first. Its other parameters are matched by name,
    and only what they name is saved: an input, the rounded output as `y` (unless an input has that
    name), a statistic, an input's shape as `<input>_shape`, or a keyword-only option. With several
    outputs, `dy` and `y` are tuples. It returns one gradient for each input that is not a constant,
    in order, and with that input's pytree structure.

    The rule converts half-precision and integer inputs to at least float32, and rounds each result
    once. It sums each gradient over any broadcast axes, and gives it the dtype and sharding of its
    input, so `backward` needs no `psum` for a shared parameter. Both passes run with the matmul
    precision, the 64-bit mode and the random-number settings of the call.

    A rule works under `jit`, `vmap`, `checkpoint`, `jvp` and nested `grad`, with these limits:

    - Forward mode transposes `backward`. It raises a `TypeError` if `backward` is not linear in
      `dy`, calls back to the host, or uses a `while_loop`.
    - Higher derivatives differentiate `backward`, and the code that computes the statistics. Use no
      `stop_gradient` there, and call another rule in place of a `while_loop`. If `backward` is not
      linear in `dy`, `hessian` takes the output's derivative from `forward`.
    - Asking for the gradient of an array that `forward` or an option closes over raises a
      `TypeError`. Pass such an array as an input.
    - Mistakes in the signatures and in the structure of the results raise errors, but a wrong
      formula or an accidental broadcast does not. Run `check` on every rule.

    Declare a rule once, at module level, because each `Rule` compiles separately. A rule whose
    functions are defined at module level can be pickled.

    Args:
        forward: The function that computes the output.
        backward: The function that computes the gradients.
        name: The name in errors and reports. By default it is the name of `forward`, without a
            `_forward` suffix.
        reference: The same function in plain JAX, which `check` differentiates. It should share no
            helper with `forward`, or a bug in that helper would go unnoticed.
        textbook: A second backward function in the form that books print, which `explain` shows
            too.
        notes: Conventions that a reader should know, such as the gradient at a kink.
        constants: The names of inputs that have no gradient, such as labels, masks and random keys.
            They are not converted. Asking for the gradient of a floating-point one raises an error.
        output_dtype: The output's dtype, a tuple with one dtype for each output, or a function from
            the inputs that are not constants to either. The default is the floating-point dtype
            that the inputs promote to. An integer or boolean output beside a floating-point one
            keeps its dtype.
        widen: Whether half-precision inputs are converted to float32. Turn it off for matrix
            products, and accumulate with `preferred_element_type` instead.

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

    name: str = _declared("name")
    forward: Callable[..., Any] = _declared("forward")
    backward: Callable[..., Any] = _declared("backward")
    reference: Callable[..., Any] | None = _declared("reference")
    textbook: Callable[..., Any] | None = _declared("textbook")
    notes: str = _declared("notes")
    constants: tuple[str, ...] = _declared("constants")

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
        declaration = Declaration.of(
            forward,
            backward,
            name=name,
            reference=reference,
            textbook=textbook,
            notes=notes,
            constants=constants,
            output_dtype=output_dtype,
            widen=widen,
        )
        self._op = Op(declaration, Tiling())
        self._entry: Callable[..., Any] = self._op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the op."""
        return self._entry(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return self._op.signature if self._entry is self._op else inspect.signature(self._entry)

    # A pickle holds a rule's arguments, or just the name of one of the library's.

    def __getstate__(self) -> dict[str, Any]:
        declaration = self._op.declaration
        if declaration.is_builtin:
            return {"builtin": declaration.name}
        names = ("name", "forward", "backward", "reference", "textbook", "notes", "constants")
        arguments = {name: getattr(declaration, name) for name in (*names, "widen")}
        if declaration.output_dtype is not promoted_float:
            arguments["output_dtype"] = declaration.output_dtype
        attributes = {n: x for n, x in vars(self).items() if n not in ("_op", "_entry")}
        return {"arguments": arguments, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "builtin" in state:
            vars(self).update(vars(builtin_rules[state["builtin"]]))
        else:
            Rule.__init__(self, **state["arguments"])
            vars(self).update(state["attributes"])


builtin_rules: dict[str, Rule] = {}


def builtin_rule(op: Op, public: Callable[..., Any]) -> Rule:
    """The rule of one of the library's ops, which is entered through a function that validates."""
    rule = builtin_rules[op.name] = Rule.__new__(Rule)
    rule._op, rule._entry = op, public
    return rule


def op_of(rule: Rule) -> Op:
    return rule._op
