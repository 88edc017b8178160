"""Where users register presets, data sets, models, schedules, metrics and callbacks."""

from collections.abc import Callable, Iterable

from pegasus.errors import UserError
from pegasus.params import extensions, overrides, resolver
from pegasus.params.extensions import Function
from pegasus.params.schema import Params


def register(name: str) -> Callable[[Function], Function]:
    """Decorates a function from an override string, or None, to params."""
    return extensions.PRESETS.register(name)


def register_dataset(name: str) -> Callable[[Function], Function]:
    """Decorates a function from REST, of the pattern NAME:REST, to pairs of input and target."""
    return extensions.DATASETS.register(name)


def register_model(
    name: str, *, engines: Iterable[str] = ("tensorflow",)
) -> Callable[[Function], Function]:
    """Decorates a function from the params and the vocabulary's number of ids to a model."""
    listed = (engines,) if isinstance(engines, str) else tuple(engines)
    if not listed or not set(listed) <= {"tensorflow", "jax"}:
        raise UserError(f'engines must list "tensorflow", "jax" or both, not {listed}.')
    return extensions.MODELS.register(name, engines=listed)


def register_schedule(name: str) -> Callable[[Function], Function]:
    """Decorates a function from the step, warm-up steps and last step to a share of the rate."""
    return extensions.SCHEDULES.register(name)


def register_metric(name: str, *, direction: str = "max") -> Callable[[Function], Function]:
    """Decorates a function from lists of inputs, predictions and references to one of numbers."""
    if direction not in ("max", "min"):
        raise UserError(
            f'direction must be "max" or "min", whichever is better, not {direction!r}.'
        )
    return extensions.METRICS.register(name, direction=direction)


def register_callback(name: str) -> Callable[[Function], Function]:
    """Decorates a subclass of `Callback`, or a function that returns a callback."""
    return extensions.CALLBACKS.register(name)


def get_params(name: str) -> Callable[..., Params]:
    """Returns a function from an override string, a dict or None to the preset's params."""
    resolver.preset(name)
    return lambda param_overrides=None: resolver.AssignableParams(
        resolver.requested(name, overrides.parse(param_overrides))
    )
