"""The models that `--fallback` and `--shortlist` name, and the wrappers through which they serve the loaded ones."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from adjudge.checkpoint.sources.source import Source, locate
from adjudge.decisions.request import Request
from adjudge.errors import RequestError, SettingError
from adjudge.families.embedder import Embedder
from adjudge.families.family import Family
from adjudge.loading.families import catalog, open_family
from adjudge.settings import Settings
from adjudge.tasks.decide.decider import Decider
from adjudge.tasks.decide.fallback import Fallback
from adjudge.tasks.decide.narrowing import Narrowing

Start = Callable[[str, Family, Settings], Decider]  # with the model's name

log = logging.getLogger("adjudge")


class Assistants:
    """Both run with the flags of the models that they serve, but without their calibration and stored questions."""

    def __init__(self, settings: Settings, served: Sequence[Family], names: Sequence[str], start: Start) -> None:
        self._embedder: Decider | None = None
        self._fallback: Decider | None = None
        own, first = replace(settings, calibration=None, questions=(), fallback=None), served[0].location.name
        if settings.fallback is not None and not (settings.calibration or any(each.questions for each in served)):
            problem = f"{first} marks no answer for review, so nothing would reach --fallback"
            raise SettingError(f"{problem}; use a model from `adjudge train`, or add --calibration")
        fallback = None if settings.fallback is None else _open(settings.fallback, settings)
        if settings.shortlist is not None:
            if all(each.questions for each in filter(None, [*served, fallback])):
                log.warning("%s weighs all its labels at once, so --shortlist changes nothing", first)
            else:
                self._embedder = _start_embedder(_open(settings.shortlist, settings), own, start)
        if fallback:
            name = fallback.location.name
            self._fallback = self._narrowed(start(f"{name}-fallback" if name in names else name, fallback, own))

    def serve(self, model: Decider) -> Decider:
        """Return the model inside the wrappers that the settings ask for."""
        model = self._narrowed(model)
        if self._fallback is None:
            return model
        try:
            self._fallback.prepare(Request("a", tuple(each for each in model.questions if model.rule(each))))
        except RequestError as error:
            raise SettingError(f"--fallback {self._fallback.name} cannot stand in for {model.name}: {error}") from None
        return Fallback(model, self._fallback)

    def _narrowed(self, model: Decider) -> Decider:
        """A model with questions of its own has a head for each, which takes any number of labels."""
        narrows = (self._embedder or model.settings.tournament) and not model.family.questions
        return Narrowing(model, self._embedder) if narrows else model


def _open(source: Source, settings: Settings) -> Family:
    return open_family(locate(source, None, catalog()), settings.literal_text)


def _start_embedder(family: Family, settings: Settings, start: Start) -> Decider:
    """It keeps its own budgets, and reads a long state in windows, so that it refuses none that the model takes."""
    name = family.location.name
    if not isinstance(family, Embedder):
        raise SettingError(
            f"{name} is no embedder; give --shortlist one, such as sentence-transformers/all-MiniLM-L6-v2"
        )
    return start(name, family, replace(settings, max_len=None, head_max_len=None, long="windows"))
