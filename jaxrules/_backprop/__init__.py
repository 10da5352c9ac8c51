"""`backprop`: a function's backward pass, one step at a time."""

import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrules._backprop.chain.working import gradient_line
from jaxrules._backprop.drawing.layout import Drawing, draw
from jaxrules._backprop.drawing.stepper import as_html
from jaxrules._backprop.graph.arguments import Arguments
from jaxrules._backprop.graph.equations import Program, flatten
from jaxrules._backprop.graph.nodes import nodes_of
from jaxrules._backprop.hints import hint_for
from jaxrules._backprop.names import names_of
from jaxrules._backprop.nonfinite import find_birth
from jaxrules._backprop.numbers import shown
from jaxrules._backprop.recording import record
from jaxrules._backprop.steps import Step, steps_of
from jaxrules._backprop.variables import Variable, variables_of
from jaxrules._backprop.watching import watched
from jaxrules._check.passes import NEEDS_VALUES
from jaxrules._core.dtypes import is_float
from jaxrules._core.validation import describe


@dataclass(frozen=True, eq=False, repr=False)
class Walk:
    """A backward pass. Print it, or show it in a notebook to step through its drawing.

    Attributes:
        value: The function's result.
        gradients: One for each argument, with its structure.
        steps: One for each op that a gradient passes through, the last op first.
        first_nonfinite: The step at which a NaN or inf is born, or None. One that reaches `value`
            or `gradients` comes first, and a mask's −inf does not count.
        aux: With `has_aux`, what the function returned beside its result. Else None.
    """

    value: Array
    gradients: tuple[Any, ...]
    steps: tuple[Step, ...]
    first_nonfinite: Step | None
    aux: Any
    _arguments: list[Variable]
    _loss: str

    @property
    def svg(self) -> str:
        """The drawing, as the text of an SVG file. It is narrow enough for a phone."""
        return self._drawing(is_wide=False).svg()

    def __repr__(self) -> str:
        head = f"{self._loss} = {shown(self.value)}"
        if step := self.first_nonfinite:
            head += f"\n! {step._forward[0].name}, {step.op}: {step._fault}"
        gradients = [str(gradient_line(x)) for x in self._arguments if x.gradient is not None]
        parts = [head]
        for layer, steps in itertools.groupby(self.steps, lambda step: step._layer):
            text = "\n\n".join(map(repr, steps))
            parts.append(f"Layer {layer}\n{textwrap.indent(text, '  ')}" if layer else text)
        return "\n\n".join([*parts, "\n  ".join(["Gradients", *gradients])])

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return as_html(self._drawing(is_wide=False), self._drawing(is_wide=True))

    def _drawing(self, is_wide: bool) -> Drawing:
        return draw(self.steps, self._arguments, self.first_nonfinite, self._loss, is_wide)


def backprop(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> Walk:
    """Walk a scalar function's backward pass, one step for each op.

    It looks through `jit` and `checkpoint`. Any other JAX call, such as `x * 2`, `jax.nn.gelu` or
    a whole `scan`, is one step. Every value and gradient is kept, so use a small batch.

    Values have the names of the variables in `f` and its helpers. A name that is used again is
    numbered, as in h₁ and h₂. Results without a name are v1, v2 and so on, and constants without
    one are c1, c2. The steps of a Flax model are grouped by layer. Names are not available inside
    `rewrite`, or while a profiler such as cProfile is running. The drawing shows at most 30 steps.

    A formula is shown only if it gives the gradient that JAX computed. Otherwise the step shows the
    chain rule itself, as in `dv2·∂v2/∂v1`, or `f_backward(dv2)` for a custom rule. `spread(dv2)`
    repeats a gradient along the axes that were reduced.

    The search for a NaN goes into loops and `cond`, to any depth. It stops at a `shard_map`, a
    `custom_vjp`, or a `while_loop` whose length differs under `vmap`. It does not see a NaN that
    never leaves a loop.

    Args:
        f: A function that returns a floating scalar, and that `jax.jit` could trace.
        *args: Its arguments, as pytrees. Each floating array gets a gradient.
        has_aux: Whether `f` returns a pair `(loss, aux)`, as for `jax.grad`.

    Returns:
        A walk, with `.value`, `.aux`, `.gradients`, `.steps`, `.first_nonfinite` and `.svg`. Each
            step has its `.op`, `.location`, `.layer`, `.operands`, `.value`, `.cotangent` and
            `.shares`, which are its contributions to the operands' gradients. If a NaN arises in a
            loop, that step's `.origin` is the op inside. Its `.iterations` has the index of each
            loop around it, the outermost first.

    Examples:
        >>> walk = jaxrules.backprop(lambda x: jaxrules.log(jaxrules.mul(x, x)), 4.0)
        >>> [step.op for step in walk.steps]
        ['log', 'mul']
        >>> print(walk.steps[1].shares["a"], walk.steps[1].shares["b"], walk.gradients[0])
        0.25 0.25 0.5
    """
    arguments = Arguments("backprop", f, args)
    program, aux_from = _trace(arguments, has_aux)
    nodes = nodes_of(program)
    result, *others = program.outputs
    seeds = [jnp.ones((), result.type.dtype), *(None for _ in others)]
    recording = record(program, nodes, arguments.arrays, arguments.floats, seeds)
    birth = find_birth(program, nodes, recording)

    walked = [node for node in nodes if node in recording.shares or (birth and node is birth.node)]
    names = names_of(program, nodes, walked, recording, arguments.names)
    variables = variables_of(walked, recording, names)
    steps = steps_of(walked, recording, variables, birth)
    return Walk(
        value=jnp.asarray(recording.values[result]),
        gradients=arguments.gradients(recording.gradients),
        steps=tuple(steps),
        first_nonfinite=next((step for step in steps if step._fault), None),
        aux=aux_from([jnp.asarray(recording.values[x]) for x in others]),
        _arguments=[variables[x] for x in program.inputs],
        _loss=names[result],
    )


def _trace(arguments: Arguments, has_aux: bool) -> tuple[Program, Callable[[list[Any]], Any]]:
    """The result is the program's first output. The function makes `aux` of the others."""
    if not isinstance(has_aux, bool):
        raise TypeError(f"backprop: `has_aux` must be True or False, got {describe(has_aux)}")
    for name, x in zip(arguments.names, arguments.arrays, strict=True):
        if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"backprop: `{name}` must hold numbers, got a {type(x).__name__}. "
                "Call backprop outside jit, grad and vmap"
            )
    if not arguments.floats:
        raise TypeError("backprop: no argument is a float, so there is no gradient to follow")
    leaves: list[Any] = []  # of `aux`, with None for each that is traced
    structure = jax.tree.structure(None)

    def outputs(*arrays: Any) -> list[Any]:
        nonlocal structure
        with watched():
            returned = arguments.call(*arrays)
        result, aux = _loss_and_aux(returned, has_aux)
        found, structure = jax.tree.flatten(aux)
        leaves.extend(None if isinstance(x, jax.core.Tracer) else x for x in found)
        return [result, *(x for x in found if isinstance(x, jax.core.Tracer))]

    def aux_from(arrays: list[Any]) -> Any:
        traced = iter(arrays)
        return jax.tree.unflatten(structure, [next(traced) if x is None else x for x in leaves])

    try:
        jaxpr = jax.make_jaxpr(outputs)(*arguments.arrays)
    except NEEDS_VALUES as error:
        raise TypeError(hint_for(error)) from error
    return flatten(jaxpr), aux_from


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"backprop: with has_aux=True, `f` must return a pair (loss, aux), got {_kind(result)}"
        )
    loss, aux = result if has_aux else (result, None)
    if not (isinstance(loss, float) or (is_float(loss) and loss.shape == ())):
        is_loss_and_aux = is_pair and not has_aux
        advice = (
            "For (loss, aux), pass has_aux=True" if is_loss_and_aux else "Sum it, or pick an entry"
        )
        raise TypeError(
            f"backprop: `f` must return one floating scalar, got {_kind(loss)}. {advice}"
        )
    return loss, aux


def _kind(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
