"""From sources to running models: find the files, open their family, start engines, and wrap the tasks."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from adjudge.backends import check_system
from adjudge.backends.executor import Executor
from adjudge.checkpoint.sources.source import Source, locate
from adjudge.decisions.calibration import Calibration, read_calibration
from adjudge.engine.cores import CoreLock
from adjudge.engine.engine import Engine
from adjudge.engine.packed import PackedBatcher
from adjudge.engine.paged import PagedBatcher
from adjudge.errors import DeviceError, FileError, SettingError, WrongModelError, quote
from adjudge.families.causal import CausalFamily
from adjudge.families.classifier import Classifier
from adjudge.families.embedder import Embedder
from adjudge.families.family import EncoderFamily, Family
from adjudge.families.text_encoder import TextEncoder
from adjudge.families.trained import Trained
from adjudge.loading.assistants import Assistants
from adjudge.loading.drafts import open_draft
from adjudge.loading.families import catalog, open_family
from adjudge.loading.precision import CPU_DEVICES, open_plan
from adjudge.settings import DEFAULT_CONTEXT, Settings
from adjudge.tasks.classify import ClassifyTask
from adjudge.tasks.decide.adaptive import Adaptive, measure_margin
from adjudge.tasks.decide.calibrated import Calibrated
from adjudge.tasks.decide.decider import Decider, past_context
from adjudge.tasks.decide.routing import AUTO, ROUTED_VARIANTS, LanguageRouter
from adjudge.tasks.decide.similarity import SimilarityDecider
from adjudge.tasks.decide.trained import TrainedDecider
from adjudge.tasks.decide.windows import Windowed
from adjudge.tasks.embed import EmbedTask
from adjudge.tasks.generate.draft_model import DraftModel
from adjudge.tasks.generate.generator import TextGenerator
from adjudge.tasks.generate.speculation import Speculation
from adjudge.tasks.rerank import RerankTask

ModelSource = tuple[Source | None, str | None]  # a source and a variant
TaskT = TypeVar("TaskT")


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """The tasks that a model can do. They share its weights and engines."""

    decider: Decider
    generator: TextGenerator | None = None
    parts: tuple["LoadedModel", ...] = ()  # the checkpoints that it routes to, in the order of ROUTED_VARIANTS
    embedder: EmbedTask | None = None
    reranker: RerankTask | None = None
    classifier: ClassifyTask | None = None

    @property
    def name(self) -> str:
        return self.decider.name

    @property
    def abilities(self) -> list[str]:
        """The names of the methods that it has a head for."""
        tasks = {"embed": self.embedder, "rerank": self.reranker, "classify": self.classifier}
        decides = self.decider.questions or not isinstance(self.decider.family, Classifier)  # a regression does not
        return [name for name, task in {**tasks, "generate": self.generator, "decide": decides}.items() if task]

    def require_generator(self) -> TextGenerator:
        return self._require(self.generator, "generate text", "a language model")

    def require_embedder(self) -> EmbedTask:
        return self._require(self.embedder, "embed", "an embedder")

    def require_reranker(self) -> RerankTask:
        return self._require(self.reranker, "rerank", "a reranker")

    def require_classifier(self) -> ClassifyTask:
        return self._require(self.classifier, "classify", "a classifier")

    def close(self) -> None:
        self.decider.close()

    def _require(self, task: TaskT | None, verb: str, kind: str) -> TaskT:
        if task is None:
            *others, last = self.abilities
            able = f"{', '.join(others)} and {last}" if others else last
            raise WrongModelError(f"{self.name} cannot {verb}: it can only {able}; use {kind}")
        return task


def load_model(
    source: Source | None, variant: str | None, settings: Settings, calibration: Calibration | None = None
) -> LoadedModel:
    return load_models([(source, variant)], settings, calibration)[0]


def load_models(
    sources: Sequence[ModelSource],
    settings: Settings,
    calibration: Calibration | None = None,
    names: Sequence[str] = (),
) -> list[LoadedModel]:
    """Load each checkpoint once, however many sources lead to it. A failure closes all that was started.

    `calibration` stands in for the settings' file, on a machine that lacks it. `names` rename the first models.
    """
    if calibration is None and settings.calibration is not None:
        calibration = read_calibration(Path(settings.calibration))
    check_system(settings.device)
    families: dict[Path, Family] = {}
    wanted = [_open_families(source, variant, settings, families) for source, variant in sources]
    if calibration:
        _check_model(calibration, list(families.values()), settings)
    draft = open_draft(settings, list(families.values()))
    chosen_names = dict(zip(wanted, names, strict=False))
    # A decoder's steps are so short that it would lose most of its time to another engine's spinning threads.
    has_decoder = any(isinstance(family.backbone, CausalFamily) for family in families.values())
    # A stream keeps a model and its assistant busy at once.
    is_assisted = settings.fallback is not None or settings.shortlist is not None
    shared = CoreLock() if is_assisted or (has_decoder and len(families) > 1) else None
    own_names = {family: chosen_names.get((family,), family.location.name) for family in families.values()}
    with ExitStack() as started:

        def start(name: str, family: Family, own: Settings) -> Decider:
            return _start(name, family, own, None, None, shared, started).decider

        assistants = Assistants(settings, list(own_names), list(own_names.values()), start)
        models: dict[tuple[Family, ...], LoadedModel] = {}
        for family, name in own_names.items():
            # Beside other models, one that stores questions keeps them, since it may answer no others.
            own = replace(settings, questions=()) if family.questions and len(families) > 1 else settings
            model = _start(name, family, own, calibration, draft, shared, started)
            models[family,] = replace(model, decider=assistants.serve(model.decider))
        for key in wanted:
            if key not in models:
                multilingual, english = (models[family,] for family in key)
                name = chosen_names.get(key, f"{english.decider.family.location.name}-{AUTO}")
                router = LanguageRouter(name, english.decider, multilingual.decider)
                models[key] = LoadedModel(router, parts=(multilingual, english))
        started.pop_all()
    return [models[key] for key in wanted]


def start_model(family: Family, settings: Settings) -> LoadedModel:
    """Run a family that is already open, with no calibration."""
    with ExitStack() as started:
        model = _start(family.location.name, family, settings, None, None, None, started)
        started.pop_all()
    return model


def choose_context(family: Family, settings: Settings) -> int:
    """Return the longest sequence that the model will take. Unless a decoder's is set, it is enough for `max_len`."""
    name, most, max_len = family.location.name, family.max_positions, settings.max_len or 0
    context = most
    if isinstance(family, CausalFamily):
        usual = min(family.usual_max_len or DEFAULT_CONTEXT, most, settings.cache_tokens or sys.maxsize)
        keeps_usual = family.generates and max_len <= DEFAULT_CONTEXT
        context = settings.context or (usual if keeps_usual else max(max_len, usual, 2))
        if context > most:
            raise SettingError(f"context is {context:,}, and {name} reads at most {most:,} tokens")
        if (settings.cache_tokens or context) < context:
            raise SettingError(f"cache_tokens is {settings.cache_tokens:,}, and must hold one context of {context:,}")
    if max_len > context:
        raise SettingError(past_context(name, family, context, max_len))
    return context


def _open_families(
    source: Source | None, variant: str | None, settings: Settings, opened: dict[Path, Family]
) -> tuple[Family, ...]:
    """Return a source's family, or for `auto` the multilingual and the English one. New ones are added to `opened`."""
    families = []
    for each in ROUTED_VARIANTS if variant == AUTO else (variant,):
        location = locate(source, each, catalog())
        path = (location.file or location.folder).resolve()
        if path not in opened:
            opened[path] = open_family(location, settings.literal_text)
        families.append(opened[path])
    if len(set(families)) < len(families):
        problem = f"{families[0].location.name} has no english variant to route to"
        raise SettingError(f"{problem}; leave out --variant {AUTO}")
    return tuple(families)


def _check_model(calibration: Calibration, families: list[Family], settings: Settings) -> None:
    """Raise unless the calibration belongs to one of the models."""
    if all(family.digest != calibration.model_digest for family in families):
        raise FileError(
            f"{settings.calibration} was fitted for the model {quote(calibration.model)}, and the files of "
            f"{families[0].location.name} differ; use that model, or run `adjudge calibrate` again"
        )


def _start(
    name: str,
    family: Family,
    settings: Settings,
    calibration: Calibration | None,
    draft: CausalFamily | None,
    cores: CoreLock | None,
    started: ExitStack,
) -> LoadedModel:
    """Start one checkpoint's engines, which `started` can close, and wrap its decider from the inside out."""
    if isinstance(family, Trained):
        settings = replace(settings, max_len=settings.max_len or family.config.max_len)
    context = choose_context(family.backbone, settings)
    if settings.precision == "adaptive" and not family.reruns:
        settings = replace(settings, precision="fp32")
    modes = [settings]
    if settings.precision == "adaptive" and settings.device in CPU_DEVICES:
        modes = [replace(settings, device="cpu", precision=precision) for precision in ("int8", "fp32")]
        cores = cores or CoreLock()
    generates = isinstance(family, CausalFamily) and family.generates
    with ExitStack() as unowned:  # until the exact engine has started
        draft_model = None
        if draft and generates:  # first, so that the other's cache is sized by the memory that is left
            executor = _open_decoder(draft, modes[0], min(context, draft.max_positions))
            unowned.callback(executor.close)
            draft_model = DraftModel(executor, settings.prefix_cache)
        engines = []
        for mode in modes:
            others = [draft_model.executor] if draft_model and mode is modes[-1] else []
            engines.append(_start_engine(family, mode, context, cores, others))
            started.callback(engines[-1].close)
        unowned.pop_all()
    fast, exact = engines[0], engines[-1]

    if isinstance(family, Embedder):
        decider: Decider = SimilarityDecider(name, family, fast, settings, context)
    elif isinstance(family, Trained):
        decider = TrainedDecider(name, family, fast, settings, context)
    else:
        decider = Decider(name, family, fast, settings, context)
    if settings.long == "windows":
        decider = Windowed(decider)
    uncalibrated = decider
    if calibration:
        decider = Calibrated(decider, calibration)
    if exact is not fast:
        decider = Adaptive(decider, exact, measure_margin(uncalibrated, exact))
    if calibration and calibration.model_digest == family.digest:
        calibration.check(settings.calibration, decider.precision, decider.budgets)

    if isinstance(family, CausalFamily) and family.generates:  # on the exact engine, since no token is ever rerun
        speculation = Speculation.for_executor(exact.executors[0], settings.speculate, draft_model)
        return LoadedModel(decider, TextGenerator(name, family.decoder, family.tokenizer, exact, context, speculation))
    if isinstance(family, TextEncoder):  # on the exact engine too, since only a decision can be close to call
        return _with_text_tasks(decider, family, exact, settings)
    return LoadedModel(decider)


def _with_text_tasks(decider: Decider, family: TextEncoder, engine: Engine, settings: Settings) -> LoadedModel:
    shared = decider.name, family, engine, settings
    if isinstance(family, Embedder):
        return LoadedModel(decider, embedder=EmbedTask(*shared))
    reranker = RerankTask(*shared) if len(family.labels) == 1 else None
    return LoadedModel(decider, reranker=reranker, classifier=ClassifyTask(*shared))


def _start_engine(
    family: Family, settings: Settings, context: int, cores: CoreLock | None, others: Sequence[Executor]
) -> Engine:
    batcher: PackedBatcher | PagedBatcher
    is_own, family = family.backbone is family, family.backbone
    if isinstance(family, EncoderFamily):
        batcher = PackedBatcher(open_plan(family.plan, family.location, settings, is_own), settings.scheduling)
    else:
        assert isinstance(family, CausalFamily)
        executor = _open_decoder(family, settings, context)
        batcher = PagedBatcher(executor, settings.scheduling, settings.cache_tokens, settings.prefix_cache)
    return Engine(batcher, cores if batcher.executors[0].backend == "cpu" else None, others)


def _open_decoder(family: CausalFamily, settings: Settings, context: int) -> Executor:
    try:
        [executor] = open_plan(family.trace(context), family.location, replace(settings, replicas=1))
    except MemoryError:
        fix = "lower --context, or use a smaller quantization"
        raise DeviceError(f"{family.location.name} is too large for memory; {fix}") from None
    return executor
