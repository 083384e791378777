"""The loaded models, by every name that a client may use."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from adjudge.checkpoint.sources.source import canonical_variant
from adjudge.decisions.calibration import Calibration, FittedRule, read_calibration
from adjudge.engine.deciding.routing import AUTO, LanguageRouter, Model
from adjudge.engine.generating.writer import Writer
from adjudge.engine.loading import Loaded, Loader
from adjudge.engine.settings import Settings
from adjudge.errors import SettingError, quote
from adjudge.server.failures import Refusal

Wanted = tuple[str, str | None]  # a source and a variant

_ANY_MODEL = ("jev-", "laya-latest", "laya-rl-agent")  # how the names start that clients send when none was chosen


class Registry:
    def __init__(
        self, wanted: Sequence[Wanted], names: Sequence[str], settings: Settings, calibration: Calibration | None = None
    ) -> None:
        """`names` replace those of the first models."""
        if len(names) > len(wanted) or not all(name.strip() and name.isprintable() for name in names):
            raise SettingError("give --served-model-name at most once for each model, with a printable name")
        if calibration is None and settings.calibration is not None:
            calibration = read_calibration(Path(settings.calibration))
        self._calibration = calibration
        self._loader = Loader(settings, calibration)
        opened = self._loader.load_all(wanted)
        self.created = int(time.time())
        self.decimals = settings.decimals
        self.checkpoints = list(self._loader.checkpoints.values())
        self.variants: dict[str, str] = {}  # by the name of the model
        self.first = opened[0]
        # A language model can decide too, but one that was made for it goes first.
        self._first_decider = next((model for model in opened if not model.writer), self.first)
        self.first_writer = next((model for model in opened if model.writer), None)
        self._strict = len(set(opened)) > 1
        self._aliases: dict[str, Loaded] = {}
        # A model that was given no variant may be named after one, as Laya's repositories are.
        variants = [variant or model.name for model, (_, variant) in zip(opened, wanted, strict=True)]
        for model, name in zip(opened, names, strict=False):
            model.rename(name)
        for model, (source, _), variant in zip(opened, wanted, variants, strict=True):
            self._aliases.setdefault(source, model)
            if isinstance(router := model.decider, LanguageRouter):
                self._aliases.setdefault(AUTO, model)
                for name, decider in ("english", router.english), ("multilingual", router.multilingual):
                    self._add_variant(name, next(each for each in self.checkpoints if each.decider is decider))
            else:
                with suppress(SettingError):
                    self._add_variant(canonical_variant(variant), model)
        self.models: dict[str, Loaded] = {}
        for model in *opened, *self.checkpoints:
            if self.models.setdefault(model.name, model) is not model:
                self.close()
                raise SettingError(f"two models are named {quote(model.name)}; give each a --served-model-name")

    def decider(self, name: str | None) -> Model:
        return (self._chosen(name) or self._first_decider).decider

    def writer(self, name: str | None) -> Writer:
        return (self._chosen(name) or self.first_writer or self.first).writing()

    def named(self, name: str) -> Loaded | None:
        if name.startswith(_ANY_MODEL) and name not in self.models:
            return None
        if model := self.models.get(name) or self._aliases.get(name):
            return model
        with suppress(SettingError):
            return self._aliases.get(canonical_variant(name.rpartition("/")[2]))
        return None

    def unknown(self, name: str) -> Refusal:
        return Refusal(404, f"the model {quote(name)} is not loaded; use {', '.join(self.models)}", "model_not_found")

    def calibrated(self, model: Loaded) -> dict[str, FittedRule]:
        """The rules that were fitted for this model, or for one that it routes to, by question id."""
        decider, calibration = model.decider, self._calibration
        parts = (decider.english, decider.multilingual) if isinstance(decider, LanguageRouter) else (decider,)
        if calibration and any(part.digest == calibration.model_digest for part in parts):
            return calibration.questions
        return {}

    def lost(self) -> str | None:
        """Why a device of any model or replica can run nothing more, if that is so."""
        executors = (
            executor for model in self.checkpoints for runner in model.runners for executor in runner.executors
        )
        return next(filter(None, (executor.lost() for executor in executors)), None)

    def close(self) -> None:
        self._loader.close()

    def _chosen(self, name: str | None) -> Loaded | None:
        if name and (model := self.named(name)):
            return model
        if name and self._strict and not name.startswith(_ANY_MODEL):
            raise self.unknown(name)
        return None

    def _add_variant(self, variant: str, model: Loaded) -> None:
        self._aliases.setdefault(variant, model)
        self.variants[model.name] = variant
