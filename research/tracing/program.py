"""A function as the program that it traces to, which is what tells one computation from another.

Python code cannot be compared, since it may read globals, files and the environment. Its trace can.
Two equal traces also share their compiled form: pass a `Program` to a jitted function, and the
cache of `jax.jit` is keyed on the trace, with the arrays that it closed over as arguments.
"""

import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import PyTree

# In a text or a digest, this begins a part that holds in one process only, as an address does.
LOCAL = " at 0x"
# These options of an equation change no value, or repeat what its jaxpr says.
_IGNORED = frozenset({"name", "policy", "computation", "callback"})
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a program, without its arrays. It is hashable, and equal by its digest."""

    digest: str
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    results: Any = dataclasses.field(compare=False, repr=False)  # Their tree structure.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function. Call it with arguments of the shapes that it was traced for."""

    code: Code = dataclasses.field(metadata={"static": True})
    constants: Sequence[Any]  # The arrays that the function closed over.

    @property
    def shapes(self) -> PyTree:
        """The shapes and types of its results."""
        return self.code.results.unflatten(atom.aval for atom in self.code.jaxpr.outvars)

    def __call__(self, *arguments: PyTree) -> PyTree:
        """What the function returns for these arguments."""
        leaves = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.results, leaves)


run_once = jax.jit(Program.__call__, compiler_options={"xla_backend_optimization_level": 0})
"""Runs a program that is too brief to be worth optimizing, as `run_once(program, *arguments)`."""


def trace(function: Callable[..., PyTree], *arguments: PyTree, derivatives: bool = True) -> Program:
    """Traces `function` afresh, so that it reads the present value of every global.

    >>> double, twice = (trace(f, 1.0) for f in (lambda x: 2 * x, lambda y: 2 * y))
    >>> double.code == twice.code, float(double(4.0))
    (True, 8.0)

    Args:
      function: It takes and returns pytrees of arrays.
      arguments: Arrays, or only their shapes and types.
      derivatives: Whether custom derivative rules count in the digest. That takes time, and is
        needless for a program that will not be differentiated.
    """
    with full_precision():
        # JAX keeps the trace of a function object that it has seen, so it gets a new one.
        traced, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
        results = jax.tree.structure(shapes)
        code = Code(digest([traced.jaxpr, results], derivatives), traced.jaxpr, results)
    return Program(code, list(traced.consts))


def full_precision() -> AbstractContextManager[Any]:
    """Full float32 products, unless the caller states otherwise: TF32 swamps small differences."""
    stated = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(stated or "highest")


def digest(value: Any, derivatives: bool = False) -> str:
    """A hash of programs, jaxprs, arrays and plain values, or of nested lists of them."""
    text = _describe(value, derivatives)
    versions = [text, portable(text)] if LOCAL in text else [text]
    return LOCAL.join(hashlib.sha256(each.encode()).hexdigest() for each in reversed(versions))


def portable(text: str) -> str:
    """What is left of a digest in another process. That tells all but a callback's own code."""
    return re.sub(f"{LOCAL}[0-9a-f]*", "", text)


# A jitted function has one jaxpr however often it is called, and that may be very large.
_DIGESTS: weakref.WeakKeyDictionary[Jaxpr, dict[bool, str]] = weakref.WeakKeyDictionary()


def _describe(value: Any, derivatives: bool) -> str:
    if isinstance(value, Program):
        return _describe([value.code.digest, value.constants], derivatives)
    if isinstance(value, Jaxpr):
        known = _DIGESTS.setdefault(value, {})
        if derivatives not in known:
            known[derivatives] = digest("\n".join(_lines(value, derivatives)))
        return known[derivatives]
    if isinstance(value, ClosedJaxpr):
        return _describe([value.jaxpr, value.consts], derivatives)
    if isinstance(value, jax.core.Tracer):  # A derivative's rule may close over one.
        return str(jax.typeof(value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _describe(jax.random.key_data(value), derivatives)
    if getattr(value, "__array__", None) and not isinstance(value, type):
        array = np.asarray(value)
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    if isinstance(value, frozenset):
        return str(sorted(map(str, value)))
    # A key's algorithm is a tuple too, of functions, and prints as its name.
    if isinstance(value, list | tuple) and type(value).__str__ is object.__str__:
        return f"[{', '.join(_describe(item, derivatives) for item in value)}]"
    return str(value)


def _lines(jaxpr: Jaxpr, derivatives: bool) -> Iterator[str]:
    """One line for each equation. Variables are numbered, so that no name in the source counts."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    numbers = {variable: number for number, variable in enumerate(inputs + made)}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [(a.aval, a.val) if isinstance(a, Literal) else numbers[a] for a in atoms]

    yield str([variable.aval for variable in inputs])
    for equation in jaxpr.eqns:
        options: list[Any] = sorted(
            item for item in equation.params.items() if item[0] not in _IGNORED
        )
        if equation.primitive.name in _CUSTOM_DERIVATIVES:
            options = [equation.params["call_jaxpr"], derivatives and digest(_rule(equation))]
        if "callback" in equation.params:  # No trace shows what it does.
            options.append(f"{LOCAL}{abs(hash(equation.params['callback'])):x}")
        yield _describe([equation.primitive, read(equation.invars), options], derivatives)
    yield _describe(read(jaxpr.outvars), derivatives)


def _rule(equation: JaxprEqn) -> ClosedJaxpr | None:
    """A custom derivative is traced only on demand, so the jaxpr that calls it does not show it."""
    apply = functools.partial(
        equation.primitive.bind, **equation.primitive.get_bind_params(equation.params)
    )
    fixed = equation.params["num_consts"]  # These cannot be differentiated.

    def cotangent(x: Any) -> Any:
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return x if is_inexact else np.zeros(x.shape, jax.dtypes.float0)

    def pull_back(*inputs: Any) -> Any:
        outputs, backward = jax.vjp(functools.partial(apply, *inputs[:fixed]), *inputs[fixed:])
        return backward(jax.tree.map(cotangent, outputs))

    try:
        return jax.make_jaxpr(pull_back)(*(variable.aval for variable in equation.invars))
    except Exception:  # The rule may refuse, in a part of the program that is never differentiated.
        return None
