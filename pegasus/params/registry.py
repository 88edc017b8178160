"""Where users register presets, data sets, models, schedules and callbacks."""

from collections.abc import Callable, Iterable, Mapping

from pegasus.errors import UserError, suggest
from pegasus.params import all_params, extensions, overrides  # noqa: F401
from pegasus.params.extensions import Function
from pegasus.params.schema import Params

# Takes an override string or None.
ParamsFunction = Callable[..., Params]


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


def register_callback(name: str) -> Callable[[Function], Function]:
    """Decorates a subclass of `Callback`, or a function that returns a callback."""
    return extensions.CALLBACKS.register(name)


def get_params(name: str) -> ParamsFunction:
    """Returns a function from an override string, or None, to the preset's params."""
    if name not in (known := preset_names()):
        raise UserError(
            f'There is no preset "{name}". {suggest(name, known)} `pegasus params` lists them.'
        )
    entry = extensions.PRESETS.find(name)

    def with_own_params(param_overrides: str | Mapping[str, object] | None = None) -> Params:
        if param_overrides is not None:
            param_overrides = overrides.as_text(param_overrides)
        own = entry.defaults | overrides.values(Params(), param_overrides, only=entry.defaults)
        with extensions.blamed(f'The preset "{name}"'):
            params = entry.given(own)(param_overrides)
        if not isinstance(params, Params):
            raise UserError(f'The preset "{name}" gave {params!r:.40}. Return the params.')
        vars(params).update(own)
        return params

    return with_own_params


def preset_names() -> list[str]:
    return sorted(extensions.PRESETS.all())
