"""Embedders: a vector for each text. One decides a choice by the cosine between the state and each option."""

from collections.abc import Sequence

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.errors import RequestError, quote
from adjudge.families.family import Prompt, Reading, State
from adjudge.families.pooling import PooledHead, products, unit_rows
from adjudge.families.text_encoder import TextEncoder
from adjudge.plan.batch import Outputs

# The usual factor in contrastive training, so a softmax of it is the model's own estimate.
_COSINE_SCALE = 20.0
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class Embedder(TextEncoder):
    name = "embedder"
    head: PooledHead
    reruns = False  # all requests share the embeddings of their options

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        self.prompts = {"query": "", "document": ""} | self.prompts  # sentence-transformers gives these to every model
        self.dimensions = min(self.width, self.setup.modules.settings.truncate_dim or self.width)
        # A state is a query and an option a document, for a model that tells the two apart.
        documents = filter(None, map(self.prompts.get, _DOCUMENT_PROMPTS))
        self.state_prompt = self.prompts["query"] or self.default_prompt
        self.option_prompt = next(documents, "" if self.prompts["query"] else self.default_prompt)

    def prompt_text(self, name: object) -> str:
        """Return the text that a named prompt puts before each input."""
        if name is None:
            return self.default_prompt
        if not isinstance(name, str) or name not in self.prompts:
            known = ", ".join(map(quote, self.prompts))
            raise RequestError(f"this embedder has no prompt named {quote(name)}; use {known}, or none")
        return self.prompts[name]

    def spell_state(self, text: str) -> str:
        return self.state_prompt + text

    def can_answer(self, question: Question) -> bool:
        return question.type == "choice"

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Return only the state's sequence. `SimilarityDecider` embeds the options, and keeps them."""
        self.require_choice(question)
        return self.lone_state(question, state, budget)

    def directions(self, outputs: Sequence[Outputs], prompt: str) -> Floats:
        """Return each sequence's embedding, at a length of 1."""
        return unit_rows(self.rows([self.pool(each, prompt) for each in outputs])[:, : self.dimensions])

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        """`outputs` are the state's, and then one matrix with the options' directions."""
        state, (options,) = outputs
        cosines = products(self.directions([state], self.state_prompt), options)[0]
        return Reading((_COSINE_SCALE * cosines).tolist())
