"""`adjudge pull`"""

from typing import Annotated

from adjudge.checkpoint.sources.source import VARIANTS, locate
from adjudge.cli.options import ModelArgument, ModelOption, one_model, option
from adjudge.families.causal import CausalFamily
from adjudge.loading.families import catalog, open_family


def pull(
    source: ModelArgument = None,
    model: ModelOption = None,
    variant: Annotated[str | None, option("NAME", f"Of Laya: {', '.join(VARIANTS)} or all. [default: english]")] = None,
) -> None:
    """Download a model. Takes its newest or its pinned revision, checks it, and prints its folder or GGUF file."""
    variants = {"all": VARIANTS, "auto": ("english", "multilingual")}.get(variant or "", (variant,))
    for name in variants:
        location = locate(one_model(source, model), name, catalog(), refresh=True)
        family = open_family(location)
        if isinstance(family, CausalFamily):
            family.trace(1)  # an encoder is traced as it is opened
        print(location.file or location.folder, flush=True)
