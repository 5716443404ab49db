"""The loss of a user's loop, as it is at each step.

Tracing it takes longer than many a training step. So a trace is kept until the model or the batch
has another form, or something that the loss reads has changed.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Scalar

from research import cpu
from research.errors import InputError
from research.objective import BatchForm, Inputs, PureLoss, pure, split_batch, take_apart
from research.tracing.closure import watch
from research.tracing.program import full_precision

MAX_TRACES = 64  # One for each shape of batch.
CHECK_SHARE = 0.005  # Of the loop's time, for traces that only check that nothing has changed.


@dataclasses.dataclass(frozen=True)
class Form:
    """A traced loss, and how its arrays become the user's model and batch. It can be static."""

    loss: PureLoss
    batch: BatchForm
    as_model: Callable[..., Any] = dataclasses.field(compare=False)  # Of params and state.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moment:
    """One step of the loop, in copies that the loop cannot change or donate."""

    form: Form = dataclasses.field(metadata={"static": True})
    params: PyTree
    inputs: Inputs

    @property
    def model(self) -> Any:
        """The model, of the type that the user gave."""
        return self.form.as_model(self.params, self.inputs.state)

    @property
    def batch(self) -> Any:
        """The batch, in the structure that the user gave."""
        return self.form.batch.fill(self.inputs.examples)

    def loss(self, params: PyTree, batch: Any = None, lift: bool = True) -> Scalar:
        """The loss of that step, on its own batch or on another of the same shapes.

        Without `lift`, 16-bit arithmetic stays as the user wrote it.
        """
        examples = self.inputs.examples if batch is None else split_batch(batch)[0]
        loss = dataclasses.replace(self.form.loss, lifts=lift)
        return loss(params, self.inputs._replace(examples=examples))


class _Trace(NamedTuple):
    signature: Any  # Everything about the arguments that it depends on.
    form: Form
    originals: Sequence[Any]  # The arrays that the loss closed over.
    constants: list[Any]  # Copies of those.


class LiveLoss:
    """Follows `loss_fn(model, batch)` through a loop.

    Attributes:
      version: How often the loss has been seen to compute something else than before.
      missed: Whether a change was once found late. From then on it is traced at every step.
    """

    def __init__(self, loss_fn: Callable[..., Any]) -> None:
        self.version, self.missed = 0, False
        self._loss_fn = loss_fn
        self._traces: list[_Trace] = []
        self._has_changed: Callable[[], bool] = lambda: False
        self._calls, self._rewritten_at, self._check_at = 0, -2, 0.0

    def take(self, model: Any, batch: Any, evaluates: bool) -> tuple[Moment, Scalar | None]:
        """Copies one step, and starts to compute its loss if `evaluates`."""
        parts, (examples, batch_form) = take_apart(model), split_batch(batch)
        arrays = [parts.params, examples, parts.state]
        leaves = jax.tree.leaves(arrays)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise InputError("recorder.step writes files. Call it outside your jitted step.")
        signature = parts.static, batch_form, batch_form.rest, [*map(jax.typeof, leaves)]
        trace = next((t for t in self._traces if _are_equal(t.signature, signature)), None)
        is_stale, compiles = self.missed or self._has_changed(), True
        if is_stale or trace is None or self._is_check_due():
            began, old = time.perf_counter(), trace
            loss, _, (*_, originals) = pure(self._loss_fn, model, batch)
            form = Form(loss, batch_form, parts.rebuild)
            trace = _Trace(signature, form, originals, [*map(self._copy_of, originals)])
            if old and _compute_alike(old, trace):
                trace = old
            elif old or is_stale:
                self.version, self.missed = self.version + 1, self.missed or not is_stale
            if old and old.form.loss != loss:
                # A number that changes at every step would have the loss compiled at each.
                compiles, self._rewritten_at = self._rewritten_at < self._calls - 1, self._calls
            others = [] if is_stale or self.missed else [t for t in self._traces if t is not old]
            self._traces = [trace, *others][:MAX_TRACES]
            self._has_changed = watch(self._loss_fn)
            self._check_at = began + (time.perf_counter() - began) / CHECK_SHARE
        self._calls += 1
        # JAX reads a NumPy array in the background, by when the loop may have filled it again.
        arrays = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arrays)
        compiled = trace.form.loss if evaluates and compiles else None
        value, (params, examples, state) = _copy(compiled, arrays, trace.constants)
        moment = Moment(trace.form, params, Inputs(examples, state, trace.constants))
        if evaluates and not compiles:
            with full_precision():
                value = moment.loss(params)
        return moment, value

    def check(self, last: Moment) -> None:
        """Looks for a change that has gone unnoticed since the latest trace."""
        if not (self.missed or self._has_changed()):
            self._calls = 0  # A check is due at the first call.
            with contextlib.suppress(RuntimeError):  # The loop has since donated what it reads.
                self.take(last.model, last.batch, evaluates=False)

    def _copy_of(self, constant: Any) -> Any:
        """The loop may donate or refill what its loss closes over. That may be a whole data set."""
        for trace in self._traces if isinstance(constant, jax.Array) else ():
            for original, copy in zip(trace.originals, trace.constants, strict=True):
                if original is constant:
                    return copy
        return jnp.array(constant)

    def _is_check_due(self) -> bool:
        # Processes that share their arrays must decide alike, so they cannot go by the clock.
        is_late = jax.process_count() == 1 and time.perf_counter() > self._check_at
        return is_late or self._calls & (self._calls - 1) == 0


def evaluate(moment: Moment, params: PyTree) -> float:
    """The loss of one step at other parameters, by the program that was compiled for the loop."""
    examples, state, constants = moment.inputs
    return float(_copy(moment.form.loss, [params, examples, state], constants)[0])


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # They hold arrays, such as one of file names.
        return False


def _compute_alike(old: _Trace, new: _Trace) -> bool:
    pairs = zip(old.constants, new.constants, strict=True)
    return old.form.loss == new.form.loss and all(
        a is b or jnp.all((a == b) | ((a != a) & (b != b))) for a, b in pairs
    )


@functools.partial(jax.jit, static_argnums=0)
def _copy(loss: PureLoss | None, arrays: list[Any], constants: list[Any]) -> tuple[Any, list[Any]]:
    params, examples, state = arrays
    with full_precision():
        value = loss and cpu.accelerate(loss)(params, Inputs(examples, state, constants))
    return value, jax.tree.map(jnp.copy, arrays)
