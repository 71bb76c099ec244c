"""What a target is, and targets by name, so that a config or a saved model can refer to one."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Key

from flows.aliases import Jitted, Json
from flows.core.registry import Registry
from flows.errors import InputError

P = ParamSpec("P")
T = TypeVar("T", bound="Target")
LogDensity = Callable[[Float[Array, "*event"]], Float[Array, ""]]

TARGETS = Registry("target")


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """An unnormalised density exp(`log_density`(x)). It can be called like `log_density`.

    Attributes:
        log_density: a JAX function from one point of this `shape` to one number: minus the
            energy, in units of kT.
        log_z: the logarithm of its integral, where that is known.
        sample: `sample(key, n)` draws from it, exactly or by Monte Carlo, where that can be done.
        observables: functions of one point, whose averages `flows-eval reweight` reports.
        space: where the points lie: the `space` of a model that suits it, which for a flow is that
            of its base. None is not checked.
        recipe: the name and options as JSON; `register` sets it.
    """

    log_density: LogDensity
    shape: tuple[int, ...]
    log_z: float | None = None
    sample: Callable[[Key[Array, ""], int], ArrayLike] | None = None
    observables: Mapping[str, Callable[[Array], Array]] = dataclasses.field(default_factory=dict)
    space: str | None = None
    recipe: str | None = dataclasses.field(default=None, init=False)
    _factory: Callable[..., "Target"] | None = dataclasses.field(
        default=None, init=False, repr=False
    )

    def __call__(self, x: Float[Array, "*event"]) -> Float[Array, ""]:
        return self.log_density(x)

    def examples(self, key: Key[Array, ""], n: int) -> Float[np.ndarray, "n *event"]:
        """Training data for a model of this target."""
        if self.sample is None:
            raise InputError("This target has no sampler. Give a file of samples as `data.source`.")
        return np.asarray(self.sample(key, n), np.float32)

    # One function's targets of one recipe are equal, so a reloaded model is not compiled again.
    def __hash__(self) -> int:
        return hash((self._factory, self.recipe) if self.recipe else id(self))

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Target) and self.recipe):
            return self is other
        return (self._factory, self.recipe) == (other._factory, other.recipe)


def register(
    factory: Callable[P, T], *, complete: Callable[[Json], Json] | None = None
) -> Callable[P, T]:
    """Makes a function that returns a `Target` known to configs, under its name.

    Its arguments, which JSON must be able to hold, become keys of `config.target`. If they name
    files, `complete` may replace those by their content, which runs and models then store.

    >>> @flows.targets.register
    ... def bowl(size: int = 2):
    ...     return flows.targets.Target(lambda x: -x @ x / 2, (size,))
    >>> bowl(3).recipe
    '{"name": "bowl", "size": 3}'
    """
    name, signature = factory.__name__, inspect.signature(factory)

    @functools.wraps(factory)
    def make_and_record(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if complete:
            bound.arguments.update(complete(dict(bound.arguments)))
        if not isinstance(target := factory(*bound.args, **bound.kwargs), Target):
            raise InputError(f"{name} must return a flows.targets.Target(log_density, shape).")
        recipe = json.dumps({"name": name, **bound.arguments})
        target = dataclasses.replace(target, shape=tuple(target.shape))
        vars(target).update(recipe=recipe, _factory=factory)
        return target

    vars(make_and_record)["complete"] = complete
    return TARGETS.add(name, make_and_record)


def completed(section: Json) -> Json:
    """A config's `target`, with the content of the files that it names."""
    complete = section["name"] and vars(TARGETS[section["name"]])["complete"]
    return complete(section) if complete else section


def open_target(value: Target | str | Json) -> Target:
    """The target that `value` stands for: itself, a name, or a dict of "name" and options."""
    if isinstance(value, Target):
        return value
    if not isinstance(value, str | dict):
        raise InputError("Wrap the function as flows.targets.Target(log_density, shape).")
    options = {"name": value} if isinstance(value, str) else dict(value)
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    return TARGETS.make(options.pop("name", ""), **options)


def as_target(log_density: LogDensity, shape: tuple[int, ...]) -> Target:
    """A target to compile a function for.

    Only a registered one equals an earlier call's. Any other may read variables that have changed
    since then, and is traced anew.
    """
    if not callable(log_density):
        raise InputError("A target is a function from one point to its log-density.")
    if not isinstance(log_density, Target):
        return Target(log_density, tuple(shape))
    if tuple(log_density.shape) != tuple(shape):
        raise InputError(f"The target has shape {log_density.shape}, but the model {shape}.")
    return log_density if log_density.recipe else Target(log_density.log_density, tuple(shape))


def confined(target: Target, low: Sequence[float], high: Sequence[float]) -> Target:
    """The target inside a box, which has ends for each flattened value, and zero outside."""
    if np.isinf([low, high]).all():
        return target
    lowest, highest = np.reshape([low, high], (2, *target.shape))

    def log_density(x: Float[Array, "*event"]) -> Float[Array, ""]:
        return jnp.where(((x >= lowest) & (x <= highest)).all(), target(x), -jnp.inf)

    return Target(log_density, target.shape)


def drop_programs(target: Target, *jitted: Jitted) -> None:
    """Frees what these functions have compiled, if `target` is one that no call will reuse.

    A loop over such targets would otherwise keep all their programs, until no more can be loaded.
    """
    if target.recipe is None:
        for function in jitted:
            function.clear_cache()


def check_space(log_density: LogDensity, space: str) -> None:
    """Checks that target and model share a space. If not, the weights would still look sound."""
    if isinstance(log_density, Target) and log_density.space not in (None, space):
        raise InputError(
            f"The target is a density on {log_density.space}, but the model draws from {space}. "
            "Choose a model that fits; docs/science.md lists them."
        )


def log_densities(log_density: LogDensity, x: Float[Array, "n *event"]) -> Float[Array, " n"]:
    """`log_density` at each point. Any other shape would be broadcast into wrong weights."""
    if isinstance(log_density, Target) and x.shape[1:] != tuple(log_density.shape):
        raise InputError(f"The target has shape {log_density.shape}, but the model {x.shape[1:]}.")
    values = jnp.asarray(jax.vmap(log_density)(x))
    if values.shape != x.shape[:1]:
        raise InputError(
            f"The target must map one point of shape {x.shape[1:]} to one number, but it gives "
            f"shape {values.shape[1:]}. Is a sum missing?"
        )
    return values


def scores(log_density: LogDensity, x: Float[Array, "n *event"]) -> Float[Array, "n *event"]:
    """The gradient of `log_density` at each point: the force, in units of kT."""
    return jax.grad(lambda x: log_densities(log_density, x).sum())(x)
