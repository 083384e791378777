"""`adjudge convert`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from adjudge.backends.coreml.interface import BUCKETS
from adjudge.backends.coreml.package import SUFFIX
from adjudge.cli.options import ModelOption, Variant, one_model, option, switch
from adjudge.cli.output import print_lines
from adjudge.errors import SettingError, quote


def convert(
    output: Annotated[Path, option("FILE", "The .gguf or .mlpackage to write.", "-o", "--output")],
    source: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A safetensors checkpoint or a LoRA adapter.")
    ] = None,
    model: ModelOption = None,
    to: Annotated[
        str | None,
        option("FORMAT", "gguf for a language model, coreml for an encoder. [default: by the output's name]"),
    ] = None,
    kind: Annotated[str | None, option("NAME", "Of a GGUF: F16, Q8_0 or Q4_0. [default: Q8_0]", "--type")] = None,
    base: Annotated[str | None, option("MODEL", "An adapter's base. [default: the one that it names]")] = None,
    variant: Variant = None,
    precision: Annotated[str | None, option("MODE", "Of a Core ML package: fp32 or fp16. [default: fp32]")] = None,
    buckets: Annotated[
        str | None, option("N,N,...", f"Its lengths, in tokens. [default: {','.join(map(str, BUCKETS))}]")
    ] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace the output if it exists.")] = False,
    no_check: Annotated[bool, switch("--no-check", "Do not compare the output's answers with the input's.")] = False,
) -> None:
    """Write a model as one GGUF or as a Core ML package. Merges a LoRA adapter into its base, and checks the result."""
    source = one_model(source, model)
    if to is None:
        to = "coreml" if output.suffix == SUFFIX else "gguf"
    if to == "gguf":
        _refuse_flags(to, variant=variant, precision=precision, buckets=buckets)
        if source is None:
            raise SettingError("name the model to convert")
        _to_gguf(source, output, "Q8_0" if kind is None else kind, base, overwrite, not no_check)
    elif to == "coreml":
        from adjudge.conversion.coreml import export

        _refuse_flags(to, type=kind, base=base)
        lengths = BUCKETS if buckets is None else _lengths(buckets)
        path = output.expanduser()
        made, checked = export(source, path, precision or "fp32", lengths, variant, overwrite, not no_check)
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        print_lines(
            f"{output}: {made.precision}, buckets of {', '.join(map(str, made.buckets))} tokens, {size / 1e6:,.1f} MB"
        )
        print_lines(
            "Its results agree with the CPU's." if checked else "It is checked against the CPU when a Mac loads it."
        )
    else:
        raise SettingError(f"--to is {quote(to)}; use gguf or coreml")


def _refuse_flags(to: str, **flags: str | None) -> None:
    for name, value in flags.items():
        if value is not None:
            raise SettingError(f"--{name} does not go with --to {to}; leave it out")


def _lengths(text: str) -> list[int]:
    try:
        return [int(length) for length in text.split(",")]
    except ValueError:
        raise SettingError(f"--buckets is {quote(text)}; give lengths such as 128,256,512") from None


def _to_gguf(source: str, output: Path, kind: str, base: str | None, overwrite: bool, check: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from adjudge import conversion

    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Writing")

    def advance(written: int, total: int) -> None:
        """The bar starts late, so that it leaves the terminal to a download's."""
        bar.start()
        bar.update(task, completed=written, total=total, description="Writing" if written < total else "Checking")

    try:
        found = conversion.convert(source, output.expanduser(), kind, base, overwrite, check, advance)
    finally:
        if bar.live.is_started:
            bar.stop()
    print_lines(f"{output}: {kind.upper()}, {output.expanduser().stat().st_size / 1e6:,.1f} MB")
    if found:
        print_lines(f"Outputs differ from the input's by {found.error:.2%} of their spread.")
    if found and found.questions:
        print_lines(
            f"{found.same_answers} of {found.questions} sample questions get the same answer. "
            f"The largest change in a probability is {found.largest_change:.4f}."
        )
