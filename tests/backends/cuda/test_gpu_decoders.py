"""Decoders on `--device cuda`, with no network: `make test-gpu`.

With TRITON_INTERPRET=1 they run on the CPU. Those that are marked `verify` are left out of the sample that CI runs.
"""

import re
from contextlib import closing

import numpy as np
import pytest

import adjudge
from adjudge.backends.cuda.tuning import tune
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.weights.formats import FORMATS, QUANTIZED_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor, TileScales
from adjudge.generation.sampler import Sampler
from adjudge.generation.sampling import Sampling
from adjudge.models.blocks import rope_table
from adjudge.models.decoder import open_decoder
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks
from adjudge.plan.candidates import LEAST_CANDIDATES
from tests.backends.cuda import bounds, plans, truncating_dot
from tests.backends.cuda.plans import INTERPRETED, open_cuda
from tests.conversion.stored import assert_recorded_answers
from tests.support import decoder_cases
from tests.support.decoders import ARCHITECTURES, random_decoder
from tests.support.recorded import DATA

pytestmark = pytest.mark.gpu

interpreted_only = pytest.mark.skipif(not INTERPRETED, reason="it looks inside Triton's interpreter")
# One case of each kernel.
_EACH_KERNEL = "product.*Q5_1.*96|head_linear.*Q8_0.*10|columns|rotated=6-.*True|value_size=24|conv.*300|groups=4"
_EACH_KERNEL += "|delta.*12-.*True|attention_layer.*selected|experts-up=F8"


def sampled(names, pattern):
    return [pytest.param(name, marks=() if re.search(pattern, name) else pytest.mark.verify) for name in names]


def check_case(name, precision):
    decoder_cases.check(name, lambda plan: open_cuda(plan, precision), plans.TOLERANCES[precision])


@pytest.fixture(autouse=True)
def accesses(monkeypatch):
    return bounds.install(monkeypatch) if INTERPRETED else None


@pytest.mark.parametrize("precision", ["compensated"], indirect=True)
@pytest.mark.parametrize(
    "name",
    sampled(
        decoder_cases.CASES,
        f"{_EACH_KERNEL}|lookup(?!.*IQ[12])|E4M3-depth=200|Q6_K$|rms|rope|route|True-(window=20|causal)",
    ),
)
def test_op_matches_the_reference(name, precision):
    check_case(name, precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"], indirect=True)
@pytest.mark.parametrize(
    "name", sampled(filter(re.compile("down=Q5_0|value_size=24|experts-up=F8").search, decoder_cases.CASES), "Q5_0")
)
def test_op_matches_the_reference_in_other_precisions(name, precision):
    check_case(name, precision)


@interpreted_only
@pytest.mark.verify
@pytest.mark.parametrize("name", [name for name in decoder_cases.CASES if re.search(_EACH_KERNEL, name)])
def test_op_matches_the_reference_in_a_gpus_own_tiles(name, monkeypatch):
    monkeypatch.setattr("adjudge.backends.cuda.device.tune_for_interpreter", lambda mode, size: tune(mode, 90, 9, size))
    plan, sequences = decoder_cases.build(name)
    with closing(open_cuda(plan)) as executor:
        plans.assert_decodes_like_reference(executor, [ids[:37] for ids in sequences[1:2]], (1, 35, 1))


@pytest.mark.parametrize("heads", [(2, 2, 256, 256, 30), (3, 1, 576, 512)], ids=["Qwen3.5", "DeepSeek"])
def test_heads_that_are_read_in_pieces(heads):
    with closing(open_cuda(plans.paged_attention(*heads))) as executor:
        plans.assert_decodes_like_reference(executor, [list(range(36))], (35, 1))
        assert executor.page_bytes == 16 * 4 * (576 if 576 in heads else 1024)  # a latent is kept once


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_partial_rope_in_a_products_epilogue_and_a_norm_after_a_sigmoid(interleaved):
    case = decoder_cases.Case("epilogues")
    trace, x = case.trace, case.input(40)
    projected = case.linear(x, 39)
    rotated = trace.rope(projected.columns(0, 26), rope_table(100, 6, 128), 13, interleaved)
    normed = trace.norm(trace.activation(x, "sigmoid"), case.tensor(40), None, 1e-6, centered=False)
    with closing(open_cuda(trace.plan(rotated, projected.columns(26, 13), normed))) as executor:
        plans.assert_decodes_like_reference(executor, case.sequences(9))


@pytest.mark.parametrize("format", decoder_cases.FP8_FORMATS)
def test_every_fp8_code(format):
    case = decoder_cases.Case("codes")
    table = Tensor("codes", format, np.arange(256, dtype=np.uint8)[None])
    with closing(open_cuda(case.trace.plan(case.trace.embed(table, "ids")), "fp32")) as executor:
        np.testing.assert_array_equal(decoder_cases.run(executor, [[0]])[0][0], table.to_float32())


def test_a_gate_may_have_other_fp8_factors_than_its_weight():
    def scaled(columns):
        factors = case.rng.uniform(0.05, 0.2, (3, -(-200 // columns))).astype(np.float32)
        return Tensor("random", "F8_E4M3", case.matrix(20, 200, "F8_E4M3").data, TileScales(factors, 8, columns))

    case = decoder_cases.Case("factors")
    trace, x = case.trace, case.input(200)
    pairs = (scaled(64), scaled(96)), (scaled(200), case.matrix(20, 200, "F8_E4M3"))
    plan = trace.plan(*(trace.mul(trace.linear(x, weight), trace.linear(x, gate)) for weight, gate in pairs))
    with closing(open_cuda(plan)) as executor:
        plans.assert_decodes_like_reference(executor, case.sequences(3))


@pytest.mark.parametrize("format", ["BF16", "F8_E5M2", "Q4_0", "Q6_K"])
def test_tied_weights_take_the_bytes_of_the_file_once(format):
    case = decoder_cases.Case("tied")
    table = case.matrix(64, 256, format)
    x = case.trace.causal_conv(case.trace.embed(table, "ids"), case.tensor(256, 2))
    with closing(open_cuda(case.trace.plan(case.trace.linear(x, table[:])))) as executor:
        weights = executor._program._weights
        arrays = {field for (stored,) in weights.stored.values() for field in stored.fields if field is not None}
        assert not weights.matrices
        assert (
            sum(array.nbytes for array in arrays)
            == 64 * 256 * FORMATS[format].dtype.itemsize // FORMATS[format].block_values
        )


@interpreted_only
@pytest.mark.parametrize("tokens", [1, 30])
def test_only_chosen_experts_are_read_and_padding_chooses_none(accesses, tokens):
    case = decoder_cases.Case("chosen")
    logits = Tensor("logits", "F32", np.array([[9, 8, 0, 0, 0], [0, 0, 8, 0, 9]], np.float32))  # padding is token 0
    routes = case.trace.route(case.trace.embed(logits, "ids"), 2)
    stacks = [[case.matrix(32, 32, "Q4_0") for _ in range(5)] for _ in range(3)]
    plan = case.trace.plan(case.trace.experts(case.input(32), routes, *stacks))
    with closing(open_cuda(plan)) as executor:
        accesses.clear()
        plans.assert_decodes_like_reference(executor, [[1] * tokens], [tokens])
        for stored in executor._program._weights.stored[plan.ops[-1]]:
            low = stored.fields.low
            assert {(end - low.data_ptr()) * 5 // low.nbytes for ends in accesses for end in ends} & {*range(5)} == {
                2,
                4,
            }


@pytest.mark.parametrize("precision", ["fp32"], indirect=True)
def test_logits_that_are_nan_still_choose_experts_that_exist(precision):
    case = decoder_cases.Case("nan")
    logits = case.trace.embed(Tensor("logits", "F32", np.full((1, 6), np.nan, np.float32)), "ids")
    with closing(
        open_cuda(case.trace.plan(case.trace.route(logits, 2, groups=3, kept_groups=2)), precision)
    ) as executor:
        indices, weights = np.split(decoder_cases.run(executor, [[0]])[0][0][0], 2)
    assert set(indices) <= set(range(6)) and np.isnan(weights).all()


def test_a_fork_goes_on_from_copies_and_leaves_its_source_alone():
    def fork(executor):
        def step(*chunks):
            return executor.run(pack_chunks(plan, size, chunks))[0]

        executor.reserve_cache(size := CacheSize(pages=4, slots=2))
        assert step(Chunk(ids[:19], 0, [3, 0])).shape == (0, 20)
        executor.copy_page(0, 2)
        executor.copy_slot(0, 1)
        return step(Chunk([5, 6], 19, [3, 2], [0, 1], 1), Chunk(ids[19:], 19, [3, 0], [0]))

    case, plan = plans.decoder_layer()
    (ids,) = case.sequences(20)
    with closing(open_cuda(plan)) as executor:
        np.testing.assert_allclose(fork(executor), fork(ReferenceExecutor(plan)), rtol=0, atol=1e-5)


def test_batches_that_fit_no_graph():
    case, plan = plans.decoder_layer()
    with closing(open_cuda(plan)) as executor:
        plans.assert_decodes_like_reference(executor, case.sequences(*[1] * 64, 4), (1, 3))


@interpreted_only
def test_the_bounds_check_would_notice_an_overrun():
    import torch

    from adjudge.backends.cuda.kernels.stored import Fields, Stored, look_up
    from adjudge.backends.cuda.modes import MODES

    table, index = Stored("F16", 16, Fields(torch.zeros(15, 16).half())), torch.arange(16, dtype=torch.int32)
    with pytest.raises(Exception, match="out of bounds"):
        look_up(tune(MODES["fp32"], 90, 1, 0), torch.empty(1, 16, 16), table, index)


@pytest.mark.parametrize("precision", ["compensated"], indirect=True)
@pytest.mark.parametrize("architecture", sampled(ARCHITECTURES, "qwen3_5_moe|deepseek"))
def test_a_prompt_and_then_single_tokens_give_the_references_logits(tmp_path, monkeypatch, architecture, precision):
    if INTERPRETED:
        truncating_dot.install(monkeypatch)
    small = {"num_hidden_layers": 2, "full_attention_interval": 2} if "3_5" in architecture else {}
    folder = random_decoder(tmp_path, architecture, dtype="F8_E4M3" if "seek" in architecture else "BF16", **small)
    with closing(open_cuda(open_decoder(Location("tiny", folder)).plan(64), precision)) as executor:
        plans.assert_decodes_like_reference(executor, [list(range(100, 126))], (24, 1))


@pytest.mark.parametrize("format", sampled([name for name in QUANTIZED_FORMATS if name[0] == "Q"], "Q4_K|Q6_K"))
def test_integer_products_of_a_step_keep_float32s_accuracy_beside_an_outlier(format):
    case = decoder_cases.Case("integers")
    (table := case.tensor(3, 768)).data[1, 5] = 3000
    table.data[2] = 0
    x = case.trace.norm(case.trace.embed(table, "ids"), case.tensor(768), None, 1e-6, centered=False)
    with closing(open_cuda(case.trace.plan(case.trace.linear(x, case.matrix(21, 768, format))))) as executor:
        plans.assert_decodes_like_reference(executor, [[0], [1], [2]])


@pytest.mark.parametrize("rate", [-1e-3, -30.0], ids=["slow decay", "fast decay"])
def test_the_chunked_delta_rule_on_a_prompt_that_repeats_a_token(rate):
    case = decoder_cases.Case("repeats")
    rates = Tensor("rate", "F32", np.full(1, rate, np.float32))
    x, a, b = case.input(2 * 16 + 20), case.input(1, 3), case.input(1, 3)
    plan = case.trace.plan(case.trace.gated_delta(x, a, b, rates, case.tensor(1), 1, 16, False))
    with closing(open_cuda(plan)) as executor:
        plans.assert_decodes_like_reference(executor, [[1, 2] * 5 + [3] * 30 + [4, 5] * 18], (41, 1, 34))


def test_nan_is_not_lost_in_an_integer_product():
    case = decoder_cases.Case("nan")
    (table := case.tensor(1, 64)).data[0, 40] = np.nan
    plan = case.trace.plan(case.trace.linear(case.trace.embed(table, "ids"), case.matrix(5, 64, "Q8_0")))
    with closing(open_cuda(plan, "fp32")) as executor:
        assert np.isnan(decoder_cases.run(executor, [[0]])[0][0]).all()


def test_candidates_are_the_largest_logits_and_guesses_the_samplers_tokens():
    case, width = decoder_cases.Case("candidates"), 17_001
    table = case.tensor(7, width, scale=2)
    table.data[1] -= 50
    table.data[2] = table.data[2].round(1)  # some ties
    table.data[3, :200] += 9  # the best lie together
    table.data[4], table.data[5, 77], table.data[6, -1] = 1, np.nan, np.inf
    conv = case.trace.causal_conv(case.input(16), case.tensor(16, 2))  # so it is a decoder
    plan = case.trace.plan(case.trace.gather_rows(case.trace.embed(table, "ids")), conv)
    settings = [{"temperature": 0}, {"min_p": 0.1}, {"top_k": 100, "top_p": 1, "temperature": 3}, *[{}] * 4]
    samplers = [Sampler(Sampling(seed=row, **each), []) for row, each in enumerate(settings)]
    with closing(open_cuda(plan, "fp32")) as executor:
        batch = pack_chunks(plan, CacheSize(1), [Chunk(range(7), 0, [0], range(7))])
        rows = executor.launch(batch, [sampler.draw(0) for sampler in samplers])
        rows.wait()
        for row, logits in enumerate(table.data[:4]):
            ids, values, floor = rows.candidates(row)
            assert len(ids) >= LEAST_CANDIDATES and ids.tolist() == np.flatnonzero(logits >= floor).tolist()
            assert values.tolist() == logits[ids].tolist() and rows.guess(row) == samplers[row].sample(logits)
        assert [(rows.candidates(row), rows.guess(row)) for row in (4, 5, 6)] == [(None, 0)] * 3
        np.testing.assert_array_equal(rows.fetch(3, 6), table.data[3:6])


@pytest.mark.verify
def test_replies_are_the_same_whether_or_not_logits_stay_on_the_gpu(tmp_path, monkeypatch):
    from adjudge.backends.cuda.executor import CudaExecutor

    def launch(executor, batch, draws, chained=False):
        chains.append(chained)
        return plain_launch(executor, batch, draws, chained)

    chains, plain_launch = [], CudaExecutor.launch
    monkeypatch.setattr(CudaExecutor, "launch", launch)
    folder = random_decoder(tmp_path, "qwen3", dtype="F16", num_hidden_layers=1, vocab_size=16384)
    options = {"max_tokens": 3 if INTERPRETED else 200, "seed": 1, "ignore_eos": True}
    with adjudge.load(folder, device="cuda", context=256, speculate=0, prefix_cache=False) as model:
        reply = model.generate([5, 6], **options)
        assert chains.count(True) >= options["max_tokens"] // 3
        monkeypatch.setattr(CudaExecutor, "launch", lambda *_: None)
        assert model.generate([5, 6], **options).token_ids == reply.token_ids


@pytest.mark.parametrize("precision", sampled(["compensated", "fp16"], "compensated"), indirect=True)
def test_answers_of_a_decoder_are_the_cpus(tmp_path, precision):
    """On a GPU, with the layers of Qwen3-0.6B and a prompt of several chunks."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151_936, "head_dim": 128}
    sizes, length = ({"num_hidden_layers": 1}, 20) if INTERPRETED else (sizes, 2500)
    folder = random_decoder(tmp_path, "qwen3", dtype="F16", tie_word_embeddings=True, **sizes)
    ids = np.random.default_rng(0).integers(1000, size=length).tolist()
    replies, logits = [], []
    for settings in {"device": "cuda", "precision": precision}, {"device": "cpu"}:
        with adjudge.load(folder, context=length + 16, **settings) as model:
            assert model.backend == settings["device"]
            both = [model.generate(ids + more, max_tokens=3, temperature=0) for more in ([], [5, 6])]
            assert both[1].cached_tokens >= 16
            replies.append([reply.token_ids for reply in both])
            logits.append(model.logits(ids[::-7]))
    np.testing.assert_allclose(*logits, rtol=0, atol=plans.TOLERANCES[precision] * np.abs(logits[1]).max())
    assert replies[0] == replies[1] or precision == "fp16"


@pytest.mark.verify
@pytest.mark.parametrize("name", ["base-labs-1", "clef-1"])
def test_a_family_with_blocks_or_a_head_gives_its_recorded_answers(name):
    with adjudge.load(DATA / f"stored/{name}.gguf", device="cuda", precision="fp32", decimals=12) as model:
        assert_recorded_answers(model, DATA / f"stored/{name}.answers.json")
