"""Opening the draft model that the settings name, and checking that it can draft for the loaded models."""

from collections.abc import Sequence

from adjudge.checkpoint.sources.source import locate
from adjudge.errors import SettingError
from adjudge.families.causal import CausalFamily
from adjudge.families.family import Family
from adjudge.loading.families import catalog, open_family
from adjudge.settings import Settings


def open_draft(settings: Settings, families: Sequence[Family]) -> CausalFamily | None:
    """Return the draft model's family, if one is named and speculation is on. It serves every language model."""
    if settings.draft is None:
        return None
    targets = [family for family in families if isinstance(family, CausalFamily) and family.generates]
    if not targets:
        raise SettingError(f"{families[0].location.name} is a decision model and generates no text; leave out --draft")
    if not settings.speculate:
        return None
    draft = open_family(locate(settings.draft, None, catalog()))
    name = draft.location.name
    if not isinstance(draft, CausalFamily) or not draft.generates:
        raise SettingError(f"the draft model {name} is a decision model; give --draft a small language model")
    for target in targets:
        tokens = range(max(draft.tokenizer.size, target.tokenizer.size))
        if any(draft.tokenizer.token_bytes(token) != target.tokenizer.token_bytes(token) for token in tokens):
            problem = f"the draft model {name} has another vocabulary than {target.location.name}"
            raise SettingError(f"{problem}; give --draft a smaller model of the same series")
    return draft
