"""Writing a trained model's folder, so that it is either the new model or as it was."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.numpy

from adjudge.checkpoint.location import TRAINED_CONFIG
from adjudge.checkpoint.sources.layout import TRAINED_HEADS
from adjudge.decisions.calibration import answering_precision
from adjudge.decisions.stored import read_json
from adjudge.decisions.trained import FORMAT, StoredBase, TrainedConfig, is_trained, tensors_of
from adjudge.errors import FileError, SettingError
from adjudge.tables.fitting import CONFIDENCE
from adjudge.tables.output import replacing
from adjudge.tasks.decide.decider import Decider
from adjudge.training.trainer import Learned
from adjudge.writing import copy_access, destination, naming_failures, require_writable


def require_folder(output: Path) -> None:
    """Raise unless the output is new, empty or a trained model. Files beside such a model are left alone."""
    if not output.exists():
        require_writable(output)
        return
    if not output.is_dir():
        raise SettingError(f"{output} is a file, and --output names a folder; choose another")
    require_writable(output / TRAINED_CONFIG)
    if is_trained(output):
        with suppress(FileError):
            content = read_json(output / TRAINED_CONFIG)
            if isinstance(content, dict) and content.get("format") == FORMAT:
                return
    elif all(map(_is_leftover, output.iterdir())):
        return
    raise SettingError(f"{output} is neither empty nor a trained model; choose another --output, or delete it")


def write_folder(
    output: Path, base: StoredBase, model: Decider, learned: list[Learned], max_error: float
) -> TrainedConfig:
    """`model` is the base, as it ran."""
    indexes = list(dict.fromkeys(each.index for each in learned))
    heads = safetensors.numpy.save(tensors_of(indexes, [each.fit.head for each in learned]))
    config = TrainedConfig(
        base=base,
        precision=answering_precision(model.precision),
        max_len=model.settings.max_len,
        head_max_len=model.settings.head_max_len,
        max_error=max_error,
        confidence=CONFIDENCE,
        heads_digest=hashlib.sha256(heads).hexdigest(),
        questions={each.question.id: each.stored for each in learned},
    )
    require_folder(output)
    is_new, path = not output.exists(), output / config.heads_file
    earlier = [each for each in output.glob("*") if TRAINED_HEADS.fullmatch(each.name)]
    with naming_failures(output):
        destination(output).mkdir(exist_ok=True)
    try:
        with replacing(path) as file:
            file.write(heads)
        if earlier:
            copy_access(earlier[0], path)
        with replacing(output / TRAINED_CONFIG) as file:  # the moment at which the model changes
            file.write(msgspec.json.format(msgspec.json.encode(config)) + b"\n")
    except FileError:
        with suppress(OSError):
            if path not in earlier:
                path.unlink(missing_ok=True)
            if is_new:
                destination(output).rmdir()
        raise
    for old in set(earlier) - {path}:
        with suppress(OSError):
            old.unlink()
    return config


def _is_leftover(path: Path) -> bool:
    """Tell whether a file is hidden, or remains of a first run that was killed."""
    name = path.name.removesuffix(".partial")
    return name.startswith(".") or name == TRAINED_CONFIG or bool(TRAINED_HEADS.fullmatch(name))
