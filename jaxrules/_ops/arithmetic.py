"""Elementwise arithmetic. The rule sums each broadcast gradient back to its argument's shape."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dispatch import opaque
from jaxrules._core.dtypes import is_float
from jaxrules._core.elementwise import if_dtypes_agree
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import as_array, broadcasting, defer_check, known_value


def _refuse_booleans(op: str, **operands: Array) -> None:
    if jnp.result_type(*operands.values()) == jnp.bool_:
        names = " or ".join(f"`{name}`" for name in operands)
        raise TypeError(f"{op}: {names} must be numeric, got bool; convert it with astype")


def neg_forward(x: Array) -> Array:
    return -x


def neg_backward(dy: Array) -> Array:
    return -dy


NEG = declare(
    neg_forward,
    neg_backward,
    not_upcast=if_dtypes_agree,
    reference=lambda x: -x,
    output_dtype=jnp.result_type,
    is_linear=True,
)


@register(NEG)
def neg(x: ArrayLike) -> Array:
    """The entrywise negation, `−x`.

    Backward: `dx = −dy`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jaxrules.neg)(3.0))
        -1.0
    """
    x = as_array("neg", "x", x)
    _refuse_booleans("neg", x=x)
    return NEG(x)


def exp_forward(x: Array) -> Array:
    return jnp.exp(x)


def exp_backward(dy: Array, y: Array) -> Array:
    return dy * y


EXP = declare(exp_forward, exp_backward, reference=lambda x: jnp.exp(x))


@register(EXP)
def exp(x: ArrayLike) -> Array:
    """The entrywise exponential, `eˣ`.

    Backward: `dx = dy ⊙ y`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jaxrules.exp)(0.0))
        1.0
    """
    return EXP(x)


def log_forward(x: Array) -> Array:
    return jnp.log(x)


def log_backward(dy: Array, x: Array) -> Array:
    return dy / x


LOG = declare(log_forward, log_backward, reference=lambda x: jnp.log(x))


@register(LOG)
def log(x: ArrayLike) -> Array:
    """The entrywise natural logarithm.

    Backward: `dx = dy / x`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jaxrules.log)(4.0))
        0.25
    """
    return LOG(x)


def add_forward(a: Array, b: Array) -> Array:
    return a + b


def add_backward(dy: Array) -> tuple[Array, Array]:
    da = dy
    db = dy
    return da, db


ADD = declare(
    add_forward,
    add_backward,
    not_upcast=if_dtypes_agree,
    reference=lambda a, b: a + b,
    output_dtype=jnp.result_type,
    is_linear=True,
)


@register(ADD)
def add(a: ArrayLike, b: ArrayLike) -> Array:
    """The entrywise sum, `a + b`.

    Backward: `da = dy` and `db = dy`, each summed over any axes along which its input was
    broadcast.

    Args:
        a: The first term.
        b: The second term. The two broadcast together.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(lambda b: jaxrules.add(jnp.ones(3), b).sum())(1.0))
        3.0
    """
    return ADD(*broadcasting("add", a=a, b=b))


def sub_forward(a: Array, b: Array) -> Array:
    return a - b


def sub_backward(dy: Array) -> tuple[Array, Array]:
    da = dy
    db = -dy
    return da, db


SUB = declare(
    sub_forward,
    sub_backward,
    not_upcast=if_dtypes_agree,
    reference=lambda a, b: a - b,
    output_dtype=jnp.result_type,
    is_linear=True,
)


@register(SUB)
def sub(a: ArrayLike, b: ArrayLike) -> Array:
    """The entrywise difference, `a − b`.

    Backward: `da = dy` and `db = −dy`, each summed over any axes along which its input was
    broadcast.

    Args:
        a: The array to subtract from.
        b: The array to subtract. The two broadcast together.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(jaxrules.sub, argnums=1)(5.0, 2.0))
        -1.0
    """
    a, b = broadcasting("sub", a=a, b=b)
    _refuse_booleans("sub", a=a, b=b)
    return SUB(a, b)


def mul_forward(a: Array, b: Array) -> Array:
    return a * b


def mul_backward(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    da = dy * b
    db = dy * a
    return da, db


MUL = declare(
    mul_forward,
    mul_backward,
    not_upcast=if_dtypes_agree,
    reference=lambda a, b: a * b,
    output_dtype=jnp.result_type,
    is_linear=True,
)


@register(MUL)
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """The entrywise product, `a ⊙ b`.

    Backward: `da = dy ⊙ b` and `db = dy ⊙ a`, each summed over any axes along which its input was
    broadcast.

    Args:
        a: The first factor.
        b: The second factor. The two broadcast together.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(lambda x: jaxrules.mul(x, x))(3.0))
        6.0
    """
    return MUL(*broadcasting("mul", a=a, b=b))


def div_forward(a: Array, b: Array) -> Array:
    return a / b


def div_backward(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    da = dy / b
    db = -da * (a / b)
    return da, db


DIV = declare(
    div_forward,
    div_backward,
    reference=lambda a, b: jnp.divide(a, b),
    is_linear=True,
)


@register(DIV)
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """The entrywise quotient, `a / b`.

    Backward: `da = dy / b` and `db = −dy ⊙ a / b²`. The op never forms `b²`, which could overflow
    or underflow.

    Args:
        a: The numerator.
        b: The denominator. The two broadcast together.

    Returns:
        A floating-point array of the broadcast shape.

    Examples:
        >>> print(f"{jax.grad(jaxrules.div, argnums=1)(1e-25, 1e-25):.0e}")
        -1e+25
    """
    return DIV(*broadcasting("div", a=a, b=b))


def power(x: Array, a: Array) -> Array:
    """`x ** a`, with a finite derivative at `0 ** 0`, and NaN for `NaN ** 0` and `1 ** NaN`."""
    base = jnp.where((a == 0) & (x == 0), 1, x)
    return jnp.where(jnp.isnan(x) | jnp.isnan(a), x + a, base**a)


@opaque
def power_grad(dy: Array, x: Array, a: Array) -> Array:
    """`dy ⊙ a ⊙ x^(a−1)`, and 0 where `a` is, even if the other factors are not finite."""
    silenced = (a == 0) & ~jnp.isfinite(dy / x / x)  # the next derivative must be finite too
    return jnp.where(silenced, 0, dy) * a * power(jnp.where(silenced, 1, x), a - 1)


def log_base(x: Array) -> Array:
    """`log x`, but 0 at 0, where `0 ** a` does not change with `a`."""
    return jnp.log(jnp.where(x == 0, 1, x))


def pow_forward(x: Array, exponent: Array) -> Array:
    return power(x, exponent)


def pow_backward(dy: Array, x: Array, exponent: Array) -> tuple[Array, Array]:
    dx = power_grad(dy, x, exponent)
    dexponent = dy * power(x, exponent) * log_base(x)
    return dx, dexponent


POW = declare(
    pow_forward,
    pow_backward,
    reference=lambda x, exponent: jnp.power(x, exponent),
    output_dtype=jnp.result_type,
    notes="""Where the exponent is 0, the base's gradient is 0, even if dy is not finite.

    The exponent's gradient is NaN for a negative base. For a base of 0 it is 0, unless the exponent
    is negative.""",
)


@register(POW)
def pow(x: ArrayLike, exponent: ArrayLike) -> Array:
    """The entrywise power, `x ** exponent`.

    Backward: `dx = dy ⊙ a ⊙ xᵃ⁻¹` and `da = dy ⊙ y ⊙ log x`, where `a` is the exponent. Where the
    exponent is 0, `dx` is exactly 0.

    Args:
        x: The base.
        exponent: A number, or an array that broadcasts with `x`. If both are integers, it must not
            be negative.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(lambda x: jaxrules.pow(x, jnp.arange(3.0)).sum())(0.0))
        1.0
    """
    base, a = broadcasting("pow", x=x, exponent=exponent)
    if not (is_float(base) or is_float(a)):
        known = known_value(exponent)
        defer_check(lambda: a < 0)
        if known is not None and (known < 0).any():
            raise TypeError(
                f"pow: `exponent` must not be negative for an integer `x`, got {known.min()}; "
                "convert `x` to a float"
            )
    return POW(base, a)
