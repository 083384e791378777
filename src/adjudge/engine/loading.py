"""Opening sources as running models."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from adjudge.backends import check_system
from adjudge.backends.executor import Executor
from adjudge.checkpoint.sources.source import Location, Source, locate
from adjudge.decisions.calibration import Calibration, Rules, read_calibration
from adjudge.decisions.families.catalog import check_configs
from adjudge.engine.deciding.adaptive import pair
from adjudge.engine.deciding.causal_decider import open_causal
from adjudge.engine.deciding.decider import Decider, open_encoder
from adjudge.engine.deciding.routing import AUTO, LanguageRouter, Model
from adjudge.engine.deciding.runner import Runner
from adjudge.engine.generating.generator import Generator
from adjudge.engine.generating.writer import Writer
from adjudge.engine.precision import CPU_DEVICES
from adjudge.engine.settings import Settings
from adjudge.errors import FileError, RequestError, SettingError, quote
from adjudge.models.decoders import check_decoder_config, is_decoder


@dataclass(eq=False)
class Loaded:
    """Every source decides. A language model also writes text, on the same weights and cache."""

    decider: Model
    writer: Writer | None = None

    @property
    def name(self) -> str:
        return self.decider.name

    def rename(self, name: str) -> None:
        self.decider.name = name
        if self.writer:
            self.writer.name = name

    @property
    def executor(self) -> Executor:
        return self.decider.executor

    @property
    def runner(self) -> Runner | Generator:
        """Of a single checkpoint."""
        assert isinstance(self.decider, Decider)
        return self.decider.runner

    @property
    def runners(self) -> list[Runner | Generator]:
        """A single checkpoint's runners. Under `adaptive` there are two, and the second writes the text."""
        assert isinstance(self.decider, Decider)
        return self.decider.runners

    def writing(self) -> Writer:
        if self.writer is None:
            raise RequestError(f"{self.name} is a decision model and cannot generate text; use a language model")
        return self.writer

    def close(self) -> None:
        self.decider.close()


def check_any_config(folder: Path) -> None:
    """Raise unless the folder's configs describe a model that adjudge runs. Needs no weights."""
    (check_decoder_config if is_decoder(Location("", folder)) else check_configs)(folder)


def _load(location: Location, settings: Settings) -> Loaded:
    if settings.precision == "adaptive" and settings.device in CPU_DEVICES:
        return _load_adaptive(location, replace(settings, device="cpu"))
    if not is_decoder(location):
        return Loaded(open_encoder(location, settings))
    return Loaded(*open_causal(location, settings))


def _load_adaptive(location: Location, settings: Settings) -> Loaded:
    """Text is written in float32, since no token is rerun."""
    with ExitStack() as opened:
        fast, exact = (
            opened.enter_context(closing(_load(location, replace(settings, precision=mode))))
            for mode in ("int8", "fp32")
        )
        assert isinstance(fast.decider, Decider) and isinstance(exact.decider, Decider)
        pair(fast.decider, exact.decider, location)
        opened.pop_all()
    return Loaded(fast.decider, exact.writer)


class Loader:
    """Loads each checkpoint once, however many sources and variants lead to it."""

    def __init__(self, settings: Settings, calibration: Calibration | None = None) -> None:
        """`calibration` stands in for the settings' file, on a machine that lacks it."""
        self._settings, self._calibration = settings, calibration
        self.checkpoints: dict[Path, Loaded] = {}

    def load(self, source: Source | None, variant: str | None) -> Loaded:
        return self.load_all([(source, variant)])[0]

    def load_all(self, wanted: Sequence[tuple[Source | None, str | None]]) -> list[Loaded]:
        """A failure closes everything that was opened before."""
        try:
            path = self._settings.calibration
            calibration = None if path is None else self._calibration or read_calibration(Path(path))
            opened = [self._open(source, variant) for source, variant in wanted]
            if calibration:
                self._calibrate(calibration)
            return opened
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for loaded in self.checkpoints.values():
            loaded.close()

    def _open(self, source: Source | None, variant: str | None) -> Loaded:
        if variant != AUTO:
            return self._checkpoint(source, variant)
        # A source that lacks a variant lacks this one, so it goes first.
        multilingual, english = (self._checkpoint(source, each) for each in ("multilingual", "english"))
        first, second = english.decider, multilingual.decider
        if first is second or not isinstance(first, Decider) or not isinstance(second, Decider):
            raise SettingError(f"{english.name} has no english variant to route to; leave out --variant {AUTO}")
        return Loaded(LanguageRouter(first, second))

    def _calibrate(self, calibration: Calibration) -> None:
        """It must belong to one of the models. Every answer of the others needs review."""
        deciders = [each.decider for each in self.checkpoints.values() if isinstance(each.decider, Decider)]
        if all(decider.digest != calibration.model_digest for decider in deciders):
            raise FileError(
                f"{self._settings.calibration} was fitted for the model {quote(calibration.model)}, and the files of "
                f"{deciders[0].name} differ; use that model, or run `adjudge calibrate` again"
            )
        for decider in deciders:
            if decider.digest == calibration.model_digest:
                calibration.check(self._settings.calibration, decider.executor.precision, decider.budgets)
                decider.rules = Rules(calibration.questions, calibration.budgets)
            else:
                decider.rules = Rules({})

    def _checkpoint(self, source: Source | None, variant: str | None) -> Loaded:
        check_system(self._settings.device)
        location = locate(source, variant, check_any_config)
        if (path := (location.file or location.folder).resolve()) not in self.checkpoints:
            self.checkpoints[path] = _load(location, self._settings)
            self._share_cores()
        return self.checkpoints[path]

    def _share_cores(self) -> None:
        """A generator's steps are so short that it would lose most of its time to another model's spinning threads."""
        deciders = [each.decider for each in self.checkpoints.values() if each.executor.backend == "cpu"]
        runners = [runner for each in deciders if isinstance(each, Decider) for runner in each.runners]
        if any(isinstance(runner, Generator) for runner in runners):
            for runner in runners:
                runner.turns = runners[0].turns
