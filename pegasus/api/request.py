"""What the verbs have in common: how they choose params and a model, and the files they use."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

from pegasus import files
from pegasus.backend import engines
from pegasus.backend.device import Device
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.checkpoints import in_use
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.trained import OpenModel
from pegasus.data import sources, writing
from pegasus.errors import UserError
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.params import config, extensions, overrides, resolver
from pegasus.params.resolver import Config
from pegasus.params.schema import Params

Location = str | os.PathLike[str]

# What the file of each flag holds, and the endings that say so.
_CONTENTS = {"results": ("JSON", ".json"), "report": ("a web page", ".html", ".htm")}


@dataclasses.dataclass(frozen=True)
class Request:
    """The first four fields are the flags of their names. The others name files that are read."""

    params: str | None = None
    config: Location | None = None
    param_overrides: object = None
    import_modules: Sequence[str] = ()
    command: Sequence[str] = ()  # The arguments, before any flag file is expanded.
    patterns: Sequence[str | None] = ()
    models: Sequence[str | None] = ()

    def reading(self, patterns: Iterable[str | None] = (), models: Iterable[str] = ()) -> Self:
        more: dict[str, Any] = {
            "patterns": (*self.patterns, *patterns),
            "models": (*self.models, *models),
        }
        return dataclasses.replace(self, **more)

    def load_config(self) -> Config:
        """Imports the modules first, since the config may set their params."""
        extensions.import_modules(listed(self.import_modules))
        return config.load(None if self.config is None else os.fspath(self.config))

    def chosen_params(self, default: str = "") -> Params:
        loaded = self.load_config()
        if not (name := self.params or loaded.base or default):
            raise UserError(
                "No preset is named. Pass --params=NAME, or a --config with a base. "
                "`pegasus params` lists the presets."
            )
        return resolver.requested(name, overrides.parse(self.param_overrides), loaded)

    def device_options(
        self, options: DeviceOptions, arguments: object, join: HostOptions | None = None
    ) -> DeviceOptions:
        """Imports the user's modules. Call it first, with all the `arguments` that name files."""
        # The user's modules may import TensorFlow, which must know of a TPU first.
        if options.use_tpu:
            options = engines.choose_engine(options, join)
        # The engine decides which client reaches a bucket. Otherwise it waits for the model.
        if "gs://" in repr((self.load_config(), self, arguments)):
            engines.choose_engine(options, join)
        return options

    def selector(self, model_dir: Location, **others: Any) -> CheckpointSelector:
        """Reports the mistakes that need no checkpoint."""
        if not model_dir:
            raise UserError("--model_dir is empty. Name the directory of the run.")
        loaded = self.load_config()
        selector = CheckpointSelector(
            os.fspath(model_dir), self.params, self.param_overrides, config=loaded, **others
        )
        if self.params or loaded.base:
            params = self.chosen_params()
            if not is_hub_model(selector.model_dir):  # A hub model completes the params later.
                params.for_evaluation().validate()
        overrides.parse(self.param_overrides)
        return selector

    def files_in_use(self, params: Params) -> list[files.Path]:
        """Returns every file that this request, its params or its run names."""
        own = [
            f"--config={self.config or ''}",
            *(f"--import_modules={module}" for module in listed(self.import_modules)),
        ]
        return [
            *in_use.of_command([*own, *self.command]),
            *in_use.of_params(params.values()),
            *in_use.of_patterns(self.patterns),
            *(file for model in self.models for file in in_use.of_model(model or "")),
            *in_use.at(["/dev/stdin"]),
        ]

    def output(
        self, flag: str, location: Location | None, params: Params, *others: files.Output | None
    ) -> files.Output | None:
        """Checks the file that a flag names, if it was given."""
        if location is None:
            return None
        taken = [*self.files_in_use(params), *(other.path for other in others if other)]
        file = files.Output(os.fspath(location), f"--{flag}", taken)
        if flag in _CONTENTS:
            writing.check_ending(file, *_CONTENTS[flag])
        elif flag == "per_example":
            writing.check_columns(file, ("set", "example"))
        elif flag == "output":
            writing.format_of(file)
        return file


class Selection:
    """The model that a selector finds. It is opened late, so that mistakes are reported early."""

    def __init__(
        self, request: Request, selector: CheckpointSelector, device: Device | DeviceOptions | None
    ) -> None:
        """Without a `device`, the weights stay in NumPy's arrays."""
        self.request = request.reading(models=[selector.model_dir])
        self.selector, self._device = selector, device
        self.place = selector.find()
        self.params = selector.params_at(self.place)

    @functools.cached_property
    def device(self) -> Device:
        assert self._device
        if isinstance(self._device, DeviceOptions):
            return engines.open_device(self._device, params=self.params)
        return self._device

    @functools.cached_property
    def trained(self) -> OpenModel:
        device = self.device if self._device else None
        if device and self.selector.is_of_a_run:  # A trainer may have saved as the engine started.
            self.place = self.selector.find()
        return self.selector.open(self.place, device)


def listed(names: str | Iterable[str]) -> list[str]:
    """From Python, a list may come as its only entry."""
    return [names] if isinstance(names, str) else list(names)


def check_fields(
    patterns: Iterable[str], params: Params, labelled: bool = True, kept: Sequence[str] = ()
) -> None:
    """Reports a mistyped file or column before the seconds that an engine takes to start."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The files' warnings come when they are read in full.
    try:
        for pattern in filter(None, patterns):
            sources.check_fields(pattern, params, labelled, kept)
    finally:
        logging.disable(before)
