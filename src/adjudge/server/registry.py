"""The loaded models, by every name that a client may use."""

import time
from collections.abc import Sequence
from contextlib import suppress

from adjudge.checkpoint.sources.source import canonical_variant
from adjudge.decisions.calibration import Calibration
from adjudge.decisions.request import Request
from adjudge.errors import RequestError, SettingError, quote
from adjudge.families.nli import Nli
from adjudge.families.text_encoder import TextEncoder
from adjudge.loading.loader import LoadedModel, load_models
from adjudge.server.failures import Refusal
from adjudge.settings import Settings
from adjudge.tasks.classify import ClassifyTask
from adjudge.tasks.decide.decider import Decider
from adjudge.tasks.decide.routing import AUTO, ROUTED_VARIANTS
from adjudge.tasks.embed import EmbedTask
from adjudge.tasks.generate.generator import TextGenerator
from adjudge.tasks.rerank import RerankTask

ServedSource = tuple[str, str | None]  # a source and a variant

_ANY_MODEL = ("jev-", "laya-latest", "laya-rl-agent")  # how the names start that clients send when none was chosen


class Registry:
    def __init__(
        self,
        wanted: Sequence[ServedSource],
        names: Sequence[str],
        settings: Settings,
        calibration: Calibration | None = None,
    ) -> None:
        """`names` replace those of the first models."""
        if len(names) > len(wanted) or not all(name.strip() and name.isprintable() for name in names):
            raise SettingError("give --served-model-name at most once for each model, with a printable name")
        opened = load_models(wanted, settings, calibration, names)
        self.created = int(time.time())
        self.decimals = settings.decimals
        self.checkpoints = list(dict.fromkeys(part for model in opened for part in model.parts or (model,)))
        self.variants: dict[str, str] = {}  # by the name of the model
        self.first = opened[0]
        self._first_decider = min(opened, key=_rank_as_decider)
        encoders = [model for model in opened if model.embedder or model.classifier]
        self._encoders = {  # by task, the default first
            "": encoders,
            "embed": [model for model in encoders if model.embedder],
            "rerank": [model for model in encoders if model.reranker],
            "classify": sorted((model for model in encoders if model.classifier), key=lambda it: bool(it.reranker)),
        }
        self.first_generator = next((model for model in opened if model.generator), None)
        self._strict = len(set(opened)) > 1
        self._aliases: dict[str, LoadedModel] = {}
        for model, (source, variant) in zip(opened, wanted, strict=True):
            self._aliases.setdefault(source, model)
            if model.parts:
                self._aliases.setdefault(AUTO, model)
                for name, part in zip(ROUTED_VARIANTS, model.parts, strict=True):
                    self._add_variant(name, part)
            else:
                # A model that was given no variant may be named after one, as Laya's repositories are.
                with suppress(SettingError):
                    self._add_variant(canonical_variant(variant or model.decider.family.location.name), model)
        self.models: dict[str, LoadedModel] = {}
        for model in *opened, *self.checkpoints:
            if self.models.setdefault(model.name, model) is not model:
                self.close()
                raise SettingError(f"two models are named {quote(model.name)}; give each a --served-model-name")
        if settings.questions:
            self._check_questions()

    def decider(self, name: str | None) -> Decider:
        return (self._chosen(name) or self._first_decider).decider

    def generator(self, name: str | None) -> TextGenerator:
        return (self._chosen(name) or self.first_generator or self.first).require_generator()

    def generates(self, name: str | None) -> bool:
        """Whether `generator` would find one."""
        return (self._chosen(name) or self.first_generator or self.first).generator is not None

    def embedder(self, name: str | None) -> EmbedTask:
        return self.text_model(name, "embed").require_embedder()

    def reranker(self, name: str | None) -> RerankTask:
        return self.text_model(name, "rerank").require_reranker()

    def classifier(self, name: str | None) -> ClassifyTask:
        return self.text_model(name, "classify").require_classifier()

    def text_model(self, name: str | None, task: str = "") -> LoadedModel:
        """Return the named model, or the first that has the task's head, or else one that will say what it can do."""
        return self._chosen(name) or (self._encoders[task] or self._encoders[""] or [self.first])[0]

    def named(self, name: str) -> LoadedModel | None:
        if name.startswith(_ANY_MODEL) and name not in self.models:
            return None
        model = self.models.get(name) or self._aliases.get(name)
        if model:
            return model
        with suppress(SettingError):
            return self._aliases.get(canonical_variant(name.rpartition("/")[2]))
        return None

    def unknown(self, name: str) -> Refusal:
        return Refusal(404, f"the model {quote(name)} is not loaded; use {', '.join(self.models)}", "model_not_found")

    def lost(self) -> str | None:
        """Why a device of any model or replica can run nothing more, if that is so."""
        engines = [engine for model in self.checkpoints for engine in model.decider.engines]
        executors = [executor for engine in engines for executor in engine.executors]
        return next(filter(None, (executor.lost() for executor in executors)), None)

    def close(self) -> None:
        for model in self.checkpoints:
            model.close()

    def _check_questions(self) -> None:
        """Refuse stored questions at the start, if the default model would refuse them in every request."""
        decider = self.decider(None)
        try:
            decider.prepare(Request("a", decider.questions))
        except RequestError as error:
            self.close()
            raise SettingError(f"--questions: {error}") from None

    def _chosen(self, name: str | None) -> LoadedModel | None:
        model = self.named(name) if name else None
        if model:
            return model
        if name and self._strict and not name.startswith(_ANY_MODEL):
            raise self.unknown(name)
        return None

    def _add_variant(self, variant: str, model: LoadedModel) -> None:
        self._aliases.setdefault(variant, model)
        self.variants[model.name] = variant


def _rank_as_decider(model: LoadedModel) -> int:
    """Any model may decide, but one that was made for it goes first, and last one that only matches options."""
    family = model.decider.family
    if isinstance(family, TextEncoder) and not isinstance(family, Nli):
        return 1 if model.decider.questions else 3
    return 2 if model.generator else 0
