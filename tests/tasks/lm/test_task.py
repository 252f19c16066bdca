import json
import struct
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from evenbatch._support.reading.tokens import open_source
from evenbatch.tasks import lm
from evenbatch.tasks.lm._adapter import with_new
from evenbatch.training import Settings, evaluate, fit

from support.hybrid_jobs import HYBRIDS

IDS = np.array([5, 6, 7, 256, 8, 9, 256, 1, 2, 3, 4, 256])
SMALL = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def tiny():
    return lm.load("tiny")


def samples_of(task):
    batches = (task.batch([index], None) for index in range(len(task.sizes)))
    return [(batch["inputs"]["input_ids"][0].tolist(), batch["targets"].tolist()) for batch in batches]


def tokens_of(folder, records):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    lm.prepare(folder / "in.jsonl", "bytes", folder / "tokens")
    return folder / "tokens"


def llm_c(magic, version, dtype, count=12):
    return np.array([magic, version, count] + [0] * 253, "<i4").tobytes() + IDS.astype(dtype).tobytes()


def megatron(folder, code=4, dtype="<i4"):
    """Three documents, of which the first has two sequences."""
    (folder / "corpus.bin").write_bytes(IDS.astype(dtype).tobytes())
    offsets = np.array([0, 2, 4, 7]) * np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ4i4q4q", 1, code, 4, 4, 2, 2, 3, 5, *offsets, 0, 2, 3, 4)
    (folder / "corpus.idx").write_bytes(index)


@pytest.mark.parametrize("context", [1, 3, 7, 8, 100])
def test_every_token_but_a_documents_first_is_a_target_once(tmp_path, tiny, context):
    texts = ["abcdefg", "x", "hello world, at length"]
    task = lm.LanguageTask(tokens_of(tmp_path, [{"text": text} for text in texts]), *tiny, context=context)
    inputs, targets = zip(*samples_of(task), strict=True)
    assert max(map(len, inputs)) <= context and len(inputs) == sum(-(-len(text) // context) for text in texts)
    assert np.concatenate(inputs).tolist() == list("".join(texts).encode())
    assert np.concatenate(targets).tolist() == [token for text in texts for token in [*text.encode()[1:], 256]]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_loss_is_the_models_own_on_each_document_alone(tmp_path, family):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **SMALL, initializer_range=0.3)).eval()
    records = [{"prompt": "q" * number + "?", "completion": "answer " * (number % 5 + 1)} for number in range(20)]
    total = count = 0
    for record in records:
        ids = torch.tensor([[*(record["prompt"] + record["completion"]).encode(), 256]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(record["prompt"]), -100)
        count += (targets := len(record["completion"]) + 1)
        total += model(ids, labels=labels).loss.item() * targets
    task = lm.LanguageTask(tokens_of(tmp_path, records), model)
    assert task.layout == {"llama": "packed", "bloom": "padded"}[family]
    for budget in (10, 200):
        result = evaluate(task, budget)
        assert (result["loss"], result["targets"]) == (pytest.approx(total / count, abs=1e-5), count)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_chat_keeps_the_whole_turns_that_fit(tmp_path, tiny, seed):
    rng = np.random.default_rng(seed)
    masks = [rng.random(length) < rng.choice([0.5, 0.9, 1]) for length in rng.integers(2, 20, 200)]
    masks = [mask for mask in masks if mask.any()]
    records = [{"input_ids": list(range(len(mask))), "completion_mask": mask.tolist()} for mask in masks]
    expected, shortened, left_out, context = [], 0, 0, 3 + 3 * seed
    for mask in masks:
        inputs = list(range(len(mask) - 1))
        ends = [at for at in inputs[1 : context + 1] if mask[at] and not mask[at + 1]]
        if len(inputs) <= context or mask[1:].all():
            expected += [inputs[at : at + context] for at in range(0, len(inputs), context)]
        elif ends:
            expected.append(inputs[: ends[-1]])
            shortened += mask[ends[-1] + 1 :].any()
        else:
            left_out += 1
    task = lm.LanguageTask(tokens_of(tmp_path, records), *tiny, context=context)
    assert [inputs for inputs, _ in samples_of(task)] == expected
    assert (task.shortened, task.left_out) == (shortened, left_out) and min(shortened, left_out) > 0


def test_by_default_a_chat_that_fits_the_model_is_whole_and_a_longer_one_is_refused(tmp_path, tiny):
    def task_of(prompt, **options):
        records = [{"prompt": "q" * prompt, "completion": "a"}, {"text": "t" * 3000}]
        return lm.LanguageTask(tokens_of(tmp_path, records), *tiny, **options)

    assert task_of(8191).sizes.tolist() == [8192, 2048, 952]
    assert task_of(3000, budget=1500).sizes.tolist() == [3001, 1500, 1500]
    with pytest.raises(ValueError, match=r"more than the 8,192 tokens.*Pass --context 8192"):
        task_of(8192)
    assert task_of(8192, context=8192).left_out == 1


def test_held_out_documents_are_known_in_any_format_but_not_by_a_common_ending(tmp_path, tiny):
    def keys(path):
        task = lm.LanguageTask(path, *tiny, context=8)
        return [task.sample_key(index) for index in range(len(task.sizes))]

    training = keys(tokens_of(tmp_path, [{"text": text} for text in ("one", "12345678.", "abcdefgh.", "two")]))
    np.array([*b"two", 256, *b"one", 256], "<u4").tofile(tmp_path / "held.bin")
    held_out = {*keys(tmp_path / "held.bin"), *keys(tokens_of(tmp_path, [{"text": "abcdefgh."}]))}
    assert [key in held_out for key in training] == [True, False, False, True, True, True]


def test_an_answer_is_split_from_its_prompt_only_on_request(tmp_path):
    tokens = tokens_of(tmp_path, [{"prompt": "q" * 30, "completion": "a"}])
    with pytest.raises(ValueError, match="Raise the context"):
        lm.LanguageTask(tokens, *lm.load("tiny"), context=8)
    task = lm.LanguageTask(tokens, *lm.load("tiny"), context=8, whole_turns=False)
    assert fit(task, Settings(budget=8)).steps == 4  # three have no target
    assert evaluate(task, 8)["targets"] == 2


def gradients_of(model, loss):
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(("layout", "recompute"), [("packed", False), ("packed", True), ("padded", False)])
def test_a_mixture_of_experts_has_the_models_own_loss_on_each_document_alone(tmp_path, layout, recompute):
    torch.manual_seed(0)
    experts = {"num_local_experts": 4, "intermediate_size": 8, "router_aux_loss_coef": 0.5, "initializer_range": 0.3}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, **experts, num_key_value_heads=2))
    texts, expected = ["abc", "a longer text", "hello"], 0
    for text in texts:
        ids = torch.tensor([[*text.encode(), 256]])
        own = model(ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:], output_router_logits=True)
        expected += own.loss * len(text)
    task = lm.LanguageTask(tokens_of(tmp_path, [{"text": text} for text in texts]), model, recompute=recompute)
    task.layout = layout
    loss, _ = task.loss(task.batch([0, 1, 2], None))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert torch.allclose(gradients_of(model, loss), gradients_of(model, expected), atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mamba", "jamba"])
def test_a_hybrid_with_no_experts_trains_its_adapter(tmp_path, name):
    base = HYBRIDS[name]()
    base.resize_token_embeddings(257, mean_resizing=False)
    model = with_new(base, 2, seed=0)
    rows = [torch.tensor([[*text, 256]]) for text in (b"abc", b"hello")]
    expected = sum(model(input_ids=ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in rows)
    task = lm.LanguageTask(tokens_of(tmp_path, [{"text": "abc"}, {"text": "hello"}]), model, recompute=True)
    task.layout = "packed"
    model.train()
    loss, _ = task.loss(task.batch([0, 1], None))
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    adapter = {path: weight.grad for path, weight in model.named_parameters() if weight.requires_grad}
    assert all(gradient is not None for path, gradient in adapter.items() if "dt_proj" not in path)
    assert any("out_proj" in path for path in adapter) == (name == "jamba")  # whose stored runs have one there


def test_the_logits_are_never_held_and_recomputing_holds_less_with_the_same_gradient(tmp_path):
    tokens, held, gradients = tokens_of(tmp_path, [{"text": "a" * 300}, {"text": "b" * 300}]), {}, []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL | {"vocab_size": 5000}, intermediate_size=64))
        task, sizes = lm.LanguageTask(tokens, model, recompute=recompute), held.setdefault(recompute, [])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one, sizes=sizes: (sizes.append(one.numel()), one)[1], lambda one: one
        ):
            loss, _ = task.loss(task.batch([0, 1], None))
        gradients.append(gradients_of(model, loss))
    assert max(held[False]) <= 5000 * 32 and sum(held[True]) < 0.6 * sum(held[False])
    assert torch.allclose(*gradients)


def test_compiled_blocks_give_the_same_training_and_are_not_compiled_for_each_batch(tmp_path):
    tokens, graphs = tokens_of(tmp_path, [{"text": "ab" * length} for length in range(2, 60)]), []
    plain, task = (lm.LanguageTask(tokens, *lm.load("tiny")) for _ in range(2))
    with torch.compiler.set_stance(force_backend=lambda graph, _, **__: graphs.append(graph) or graph):
        found = fit(task, Settings(budget=200, compile=True))
    assert found.loss == pytest.approx(fit(plain, Settings(budget=200)).loss, abs=1e-5)
    assert 0 < len(graphs) <= 8 < found.steps
    assert "forward" not in vars(task.blocks()[0])


@pytest.mark.parametrize(
    "content",
    [
        *(IDS.astype(kind).tobytes() for kind in ("<u2", "<u4", "<i8")),
        llm_c(20240520, 1, "<u2"),
        llm_c(20240801, 7, "<u4"),
        None,
    ],
)
def test_a_stream_is_cut_at_its_end_tokens_and_loses_none(tmp_path, tiny, content):
    with (tmp_path / "train.bin").open("wb") as out:
        np.save(out, IDS) if content is None else out.write(content)
    expected = [(IDS[a:b].tolist(), IDS[a + 1 : b + 1].tolist()) for a, b in pairwise([0, 3, 6, 11])]
    assert samples_of(lm.LanguageTask(tmp_path / "train.bin", *tiny)) == expected
    assert samples_of(lm.LanguageTask(tmp_path / "train.bin", tiny[0])) == [(IDS[:-1].tolist(), IDS[1:].tolist())]


@pytest.mark.parametrize("name", ["corpus.bin", "corpus.idx", "corpus"])
@pytest.mark.parametrize("kind", [(4, "<i4"), (8, "<u2")])
def test_megatrons_documents_come_from_its_index(tmp_path, tiny, name, kind):
    megatron(tmp_path, *kind)
    assert [inputs for inputs, _ in samples_of(lm.LanguageTask(tmp_path / name, *tiny))] == [
        [5, 6, 7],
        [8, 9],
        [1, 2, 3, 4],
    ]


def test_the_rows_of_an_array_are_documents(tmp_path, tiny):
    np.save(tmp_path / "rows.npy", IDS.reshape(4, 3))
    assert samples_of(lm.LanguageTask(tmp_path / "rows.npy", *tiny))[1] == ([256, 8], [8, 9])


@pytest.mark.parametrize(
    ("vocabulary", "kind"),
    [
        (4, "<u2"),
        (17, "<u2"),
        (257, "<u2"),
        (65_536, "<u2"),
        (4, "<u4"),
        (50_257, "<u4"),
        (262_144, "<u4"),
        (151_936, "<i8"),
    ],
)
def test_a_bare_file_is_read_in_its_own_width(tmp_path, vocabulary, kind):
    for count in (20, 21, 5000):
        (ids := np.random.default_rng(count).integers(vocabulary, size=count)).astype(kind).tofile(
            tmp_path / f"{count}.bin"
        )
        assert open_source(tmp_path / f"{count}.bin")[0].ids.tolist() == ids.tolist()


@pytest.mark.parametrize("filler", [256, 0, 1])
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_padding_of_rows_is_no_target(tmp_path, filler, side):
    model, tokenizer = lm.load("tiny")
    if filler == 1:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    documents = [[*range(10, 10 + length), 256] for length in (2, 15, 7, 4)]
    padding = [[filler] * (16 - len(ids)) for ids in documents]
    rows = [ids + pads if side == "right" else pads + ids for ids, pads in zip(documents, padding, strict=True)]
    np.save(tmp_path / "rows.npy", [*rows, [filler] * 16])
    opened = side == "left" and filler == 256  # an end token opens a document too, as in a stream
    expected = [ids[0 if opened and len(ids) < 16 else 1 :] for ids in documents]
    for given in (tokenizer, None) if filler != 1 else (tokenizer,):
        task = lm.LanguageTask(tmp_path / "rows.npy", model, given)
        assert [targets for _, targets in samples_of(task)] == expected
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    lm.prepare(tmp_path / "rows.jsonl", tmp_path / "tokenizer", tmp_path / "tokens")
    assert [targets for _, targets in samples_of(lm.LanguageTask(tmp_path / "tokens", model))] == expected


@pytest.mark.parametrize(("ends", "targets"), [(7, 10), (8, 4)])
def test_a_long_run_of_end_tokens_in_a_stream_is_padding(tmp_path, tiny, ends, targets):
    np.save(tmp_path / "flat.npy", [5, 6, *[256] * ends, 7, 256])
    assert lm.LanguageTask(tmp_path / "flat.npy", *tiny).sizes.sum() == targets


def test_a_stored_token_file_of_format_1_opens(tiny):
    task = lm.LanguageTask(Path(__file__).parents[2] / "fixtures/tokens-1", *tiny)
    assert samples_of(task) == [([*b"even"], [*b"ven", 256]), ([*b"2+2=4"], [*b"4", 256])]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("tokens", lambda stored: stored[:-30], "cut short"),
        ("tokens", lambda stored: stored[:20], "cut short"),
        ("tokens", lambda stored: stored[:8] + b"\2" + stored[9:], "format 2.*Upgrade"),
        ("tokens", lambda _: b"", "is empty"),
        ("text.txt", lambda _: b"some text!", "run lm prepare"),
        ("odd.bin", lambda _: b"\1\0\2", "whole tokens"),
        ("large.bin", lambda _: b"\1\0\2\2", "has token 514, and the model knows 257"),
        ("one.bin", lambda _: b"\1\0", "gives 0 samples"),
        ("cut.bin", lambda _: llm_c(20240520, 1, "<u2", 13), "13 tokens"),
        ("corpus.bin", lambda _: IDS.astype("<i4").tobytes()[:-4], "not Megatron's index"),
    ],
)
def test_a_bad_token_file_is_named(tmp_path, tiny, name, spoil, message):
    megatron(tmp_path)
    (tmp_path / name).write_bytes(spoil(tokens_of(tmp_path, [{"text": "even"}]).read_bytes()))
    with pytest.raises(ValueError, match=message):
        lm.LanguageTask(tmp_path / name, *tiny)


def test_an_encoder_is_refused(tmp_path):
    hf.BertForMaskedLM(hf.BertConfig(**SMALL)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a causal model"):
        lm.load(tmp_path)


def test_a_model_with_no_head_is_neither_used_nor_frozen_but_may_be_trained(tmp_path, tiny):
    hf.LlamaModel(hf.LlamaConfig(**SMALL, intermediate_size=8)).save_pretrained(tmp_path / "body")
    model, tokenizer = lm.load(tmp_path / "body", tokenizer="bytes")
    task = lm.LanguageTask(tokens_of(tmp_path, [{"text": "even"}]), model, tokenizer)
    uses = (
        lambda: evaluate(task, 8),
        lambda: lm.generate(model, tokenizer, "a"),
        lambda: lm.load(tmp_path / "body", lora=2),
    )
    for use in uses:
        with pytest.raises(ValueError, match="its results would be random"):
            use()
    fit(task, Settings(budget=8, steps=2, lr=0.01))
    assert evaluate(task, 8)["targets"] == 4


def test_an_adapter_is_refused_on_a_base_that_differs_in_one_weight(tmp_path):
    base = lm.load("tiny")[0]
    base.save_pretrained(tmp_path / "base")
    task = lm.LanguageTask(tokens_of(tmp_path, [{"text": "even"}]), *lm.load(tmp_path / "base", lora=2))
    fit(task, Settings(budget=8, out=tmp_path / "run"))
    base.save_pretrained(tmp_path / "base", max_shard_size="1MB")
    assert hasattr(lm.load(tmp_path / "run", dtype="bfloat16")[0], "peft_config")
    base.model.layers[1].mlp.up_proj.weight.data[-1, -1] += 1
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="trained on other base weights"):
        lm.load(tmp_path / "run")


def test_tokens_of_another_tokenizer_are_refused(tmp_path, data):
    with pytest.raises(ValueError, match="was made with bytes"):
        lm.LanguageTask(tokens_of(tmp_path, [{"text": "a"}]), *lm.load("distilbert/distilgpt2"))


def test_a_loaded_model_fetches_no_kernels_from_the_hub(tmp_path):
    lm.load("tiny")[0].save_pretrained(tmp_path)
    assert not lm.load(tmp_path)[0].use_kernels


@pytest.mark.parametrize(("ending", "filler"), [([256], 256), ([256], 3), ([], 3)])
def test_padding_is_found_with_no_tokenizer_and_no_end_token_in_the_config(tmp_path, ending, filler):
    documents = [[*range(10, 10 + length), *ending] for length in (2, 15, 7, 4, 9)]
    np.save(tmp_path / "rows.npy", [ids + [filler] * (20 - len(ids)) for ids in documents])
    model, tokenizer = lm.load("tiny", tokens=tmp_path / "rows.npy")
    assert tokenizer is None
    ended = [ids if ending else [*ids, filler] for ids in documents]  # a lone filler may be the end token
    assert [targets for _, targets in samples_of(lm.LanguageTask(tmp_path / "rows.npy", model))] == [
        ids[1:] for ids in ended
    ]


def test_a_source_may_be_a_list_or_a_folder_of_shards(tmp_path, tiny):
    (folder := tmp_path / "shards").mkdir()
    megatron(folder)
    np.save(folder / "more.npy", IDS.reshape(4, 3))
    parts = [samples_of(lm.LanguageTask(folder / name, *tiny)) for name in ("corpus", "more.npy")]
    for source in (folder, sorted(folder.iterdir())):
        assert samples_of(lm.LanguageTask(source, *tiny)) == parts[0] + parts[1]
    assert lm.LanguageTask({"a": folder, "b": folder / "corpus"}, *tiny).sources == {"a": 7, "b": 3}
