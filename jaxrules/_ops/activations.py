"""Elementwise activations."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.elementwise import elementwise, if_dtypes_agree
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import as_flag, broadcasting
from jaxrules._formulas import elementary as maths
from jaxrules._formulas.elementary import keep_nan, mul_zero_inf, negative_part
from jaxrules._formulas.signs import saved_sign


def relu_forward(x: Array) -> Array:
    return jnp.maximum(x, 0)


def relu_backward(dy: Array, y: Array) -> Array:
    return keep_nan(jnp.where(y > 0, dy, 0), y)


RELU = declare(
    relu_forward,
    relu_backward,
    not_upcast=if_dtypes_agree,
    materialized_gradients=("x",),
    reference=lambda x: jnp.where(x > 0, x, 0),
    output_dtype=jnp.result_type,
    notes="There is no slope at 0, and the gradient there is taken as 0.",
)


@register(RELU)
def relu(x: ArrayLike) -> Array:
    """The rectified linear unit, `max(x, 0)`.

    Backward: `dx = dy ⊙ [x > 0]`. The gradient at 0 is 0.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.vmap(jax.grad(jaxrules.relu))(jnp.array([-1.0, 0.0, 2.0])))
        [0. 0. 1.]
    """
    return RELU(x)


def leaky_relu_forward(x: Array, negative_slope: Array) -> Array:
    return jnp.where(x > 0, x, mul_zero_inf(negative_slope, x))


def leaky_relu_backward(dy: Array, x: Array, negative_slope: Array) -> tuple[Array, Array]:
    dx = keep_nan(jnp.where(x > 0, dy, dy * negative_slope), x)
    dnegative_slope = dy * negative_part(x)
    return dx, dnegative_slope


def _sign_unless_the_slope_learns(wanted: tuple[str, ...], x: Array, **_: Array) -> dict:
    return {} if "negative_slope" in wanted else {"x": saved_sign(x, jnp.zeros((), x.dtype))}


LEAKY_RELU = declare(
    leaky_relu_forward,
    leaky_relu_backward,
    saves_instead=_sign_unless_the_slope_learns,
    materialized_gradients=("x",),
    reference=lambda x, negative_slope=0.01: jnp.where(x > 0, x, negative_slope * x),
    notes="""At 0 the slope is that of the negative side, as in PyTorch. In jax.nn it is 1.

    Unless the slope is learned, only the sign of x is saved.""",
)


@register(LEAKY_RELU)
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """The leaky ReLU, which is `x` where `x` is positive, and `negative_slope ⊙ x` elsewhere.

    Backward: `dx = dy` where `x > 0`, and `dx = dy ⊙ negative_slope` elsewhere.

    Args:
        x: An array of any shape.
        negative_slope: A number, or an array that broadcasts with `x` and may be learned.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(jaxrules.leaky_relu)(0.0, 0.25))
        0.25
    """
    return LEAKY_RELU(*broadcasting("leaky_relu", x=x, negative_slope=negative_slope))


def elu_forward(x: Array, alpha: Array) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(negative_part(x)))


def elu_backward(dy: Array, x: Array, alpha: Array) -> tuple[Array, Array]:
    dx = dy * jnp.where(x > 0, 1, alpha * jnp.exp(negative_part(x)))
    dalpha = dy * jnp.expm1(negative_part(x))
    return dx, dalpha


ELU = declare(
    elu_forward,
    elu_backward,
    materialized_gradients=("x",),
    reference=lambda x, alpha=1.0: jnp.where(x > 0, x, alpha * (jnp.exp(x) - 1)),
    notes="At 0 the slope is that of the negative side.",
)


@register(ELU)
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """The exponential linear unit: `x` where `x` is positive, and `alpha ⊙ (eˣ − 1)` elsewhere.

    Backward: `dx = dy` where `x > 0`, and `dx = dy ⊙ alpha ⊙ eˣ` elsewhere.

    Args:
        x: An array of any shape.
        alpha: A number, or an array that broadcasts with `x` and may be learned.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(f"{jax.grad(jaxrules.elu)(-20.0):.4e}")
        2.0612e-09
    """
    return ELU(*broadcasting("elu", x=x, alpha=alpha))


def _sigmoid(x: Array) -> Array:
    # An overflow gives the right 0, and only the backward is differentiated.
    return 1 / (1 + jnp.exp(-x))


SIGMOID = elementwise(
    _sigmoid,
    maths.sigmoid_grad,
    reference=lambda x: 1 / (1 + jnp.exp(-1.0 * x)),
)


@register(SIGMOID)
def sigmoid(x: ArrayLike) -> Array:
    """The logistic function, `σ(x) = 1 / (1 + e⁻ˣ)`.

    Backward: `dx = dy ⊙ y ⊙ (1 − y)`. It is evaluated as `dy ⊙ σ(x) ⊙ σ(−x)`, which stays accurate
    where `y` rounds to 1.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(f"{jax.grad(jaxrules.sigmoid)(20.0):.4e}")
        2.0612e-09
    """
    return SIGMOID(x)


TANH = elementwise(
    jnp.tanh,
    maths.tanh_grad,
    reference=lambda x: jnp.tanh(x),
)


@register(TANH)
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent.

    Backward: `dx = dy ⊙ (1 − y²)`. It is evaluated with the sigmoid `σ` as `4·dy ⊙ σ(2x) ⊙ σ(−2x)`,
    which stays accurate where `y` rounds to ±1.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(f"{jax.grad(jaxrules.tanh)(10.0):.4e}")
        8.2446e-09
    """
    return TANH(x)


def gelu_reference(x: Array, approximate: bool = False) -> Array:
    x = 1.0 * jnp.asarray(x)
    if approximate:
        return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + jax.scipy.special.erf(x / math.sqrt(2)))


GELU = elementwise(
    maths.gelu,
    maths.gelu_grad,
    reference=gelu_reference,
    notes="The default is the exact form, as in PyTorch. That of jax.nn is `approximate=True`.",
)


@register(GELU)
def gelu(x: ArrayLike, approximate: bool = False) -> Array:
    """The Gaussian error linear unit, `x ⊙ Φ(x)`, where `Φ` is the standard normal CDF.

    Backward: `dx = dy ⊙ (Φ(x) + x ⊙ φ(x))`, where `φ` is the standard normal density.

    Args:
        x: An array of any shape.
        approximate: Whether to use the tanh approximation of `Φ`, which is the default in `jax.nn`.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jaxrules.gelu)(0.0))
        0.5
    """
    return GELU(x, approximate=as_flag("gelu", "approximate", approximate))


SILU = elementwise(maths.silu, maths.silu_grad, reference=lambda x: x / (1 + jnp.exp(-1.0 * x)))


@register(SILU)
def silu(x: ArrayLike) -> Array:
    """The sigmoid linear unit, also called swish: `x ⊙ σ(x)`, where `σ` is the sigmoid.

    Backward: `dx = dy ⊙ (σ(x) + x ⊙ σ(x) ⊙ σ(−x))`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jaxrules.silu)(jnp.inf))
        1.0
    """
    return SILU(x)


SOFTPLUS = elementwise(maths.softplus, maths.sigmoid, reference=lambda x: jnp.log(1 + jnp.exp(x)))


@register(SOFTPLUS)
def softplus(x: ArrayLike) -> Array:
    """The softplus, `log(1 + eˣ)`, which is a smooth version of the ReLU.

    Backward: `dx = dy ⊙ sigmoid(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.grad(jax.grad(jaxrules.softplus))(0.0))
        0.25
    """
    return SOFTPLUS(x)


def _mish(x: Array) -> Array:
    return maths.saturate_below(x) * maths.mish_gate(x)[0]


def _mish_grad(x: Array) -> Array:
    gate, grad = maths.mish_gate(x)
    return gate + maths.saturate(x) * grad


MISH = elementwise(_mish, _mish_grad, reference=lambda x: x * jnp.tanh(jnp.log(1 + jnp.exp(x))))


@register(MISH)
def mish(x: ArrayLike) -> Array:
    """The Mish activation, `x ⊙ tanh(softplus(x))`.

    Backward: `dx = dy ⊙ (tanh(s) + x ⊙ sigmoid(x) / cosh(s)²)`, where `s = softplus(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(f"{jax.grad(jaxrules.mish)(0.0):.4f}")
        0.6000

    References:
        Misra, "Mish: A Self Regularized Non-Monotonic Activation Function", 2019.
    """
    return MISH(x)


def relu_squared_forward(x: Array) -> Array:
    return jnp.maximum(x, 0) ** 2


def relu_squared_backward(dy: Array, x: Array) -> Array:
    return keep_nan(jnp.where(x > 0, dy * 2 * maths.saturate_below(x), 0), x)


RELU_SQUARED = declare(
    relu_squared_forward,
    relu_squared_backward,
    materialized_gradients=("x",),
    reference=lambda x: jnp.where(x > 0, 1.0 * x * x, 0),
)


@register(RELU_SQUARED)
def relu_squared(x: ArrayLike) -> Array:
    """The square of the ReLU, `max(x, 0)²`.

    Backward: `dx = 2·dy ⊙ max(x, 0)`.

    Args:
        x: An array of any shape.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> print(jax.vmap(jax.grad(jaxrules.relu_squared))(jnp.array([-1.0, 3.0])))
        [0. 6.]

    References:
        So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
    """
    return RELU_SQUARED(x)
