"""The local back end, adapters and perplexity, on tiny models that go through the real libraries."""

import json
import math
import shutil
from random import Random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import TEMPLATE, save_tiny_model, tiny_model, tiny_tokenizer

from dscd.core.errors import DscdError
from dscd.models.adapters import AdapterCard, merged_model, read_card, write_card
from dscd.models.backends import open_chat
from dscd.models.causal import find_model, load_model
from dscd.models.chat import ChatStopped, Request, Sampling
from dscd.models.generation import Budget, Row, generate, with_fast_attention
from dscd.models.linear import Precision
from dscd.models.local import chat_tokens
from dscd.models.perplexity import Perplexity
from dscd.studies.generation_speed import benchmark

SHORT = Sampling(max_tokens=8)
HELLO = [Request("Hello")]
TOKENS = torch.arange(2, 60)[None]


@pytest.fixture(autouse=True)
def scratch_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DSCD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def base(tmp_path):
    return save_tiny_model(tmp_path / "base")


def exact(folder):
    return load_model(find_model(str(folder)), Precision())


def save_adapter(model, folder, seed, strength=1.0):
    torch.manual_seed(seed)
    tuned = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data *= strength
    tuned.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {}),
        ("qwen2", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma3_text", {"sliding_window": 8, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gpt2", {"num_key_value_heads": 4}),
    ],
)
@pytest.mark.parametrize("lengths", [(3, 30, 3, 17, 1, 64), (32,), (1,)])
def test_batches_give_the_answers_of_stock_generate(kind, settings, lengths):
    model, stops = tiny_model(kind, tie_word_embeddings=False, **settings), list(range(12))
    rows = [Row(Random(length).choices(range(2, 258), k=length), 36, Random(0)) for length in lengths]
    options = {"max_new_tokens": 36, "do_sample": False, "eos_token_id": stops}
    stock = [model.generate(torch.tensor([row.prompt]), **options)[0, len(row.prompt) :].tolist() for row in rows]
    done = generate(with_fast_attention(model), rows, stops, Sampling(temperature=0), Budget(9999, first_steps=20))
    assert len(list(done)) == len(rows)
    assert [row.answer for row in rows] == stock


def test_a_prompt_read_in_slices_gives_the_same_answer():
    model = tiny_model(max_position_embeddings=2048)
    for lengths in (1100,), (560, 530):
        rows = [Row(Random(length).choices(range(2, 258), k=length), 4, Random(0)) for length in lengths]
        stock = [model.generate(torch.tensor([row.prompt]), max_new_tokens=4)[0, len(row.prompt) :] for row in rows]
        list(generate(with_fast_attention(model), rows, {0}, Sampling(temperature=0), Budget(9999)))
        assert [row.answer for row in rows] == [answer.tolist() for answer in stock]


def test_a_prompt_is_read_once_and_a_finished_row_costs_nothing():
    model, fed = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: fed.append(inputs[0].numel()))
    rows = [Row([5] * 50, limit, Random(limit)) for limit in (1, 2, 3, 9)]
    assert [row.limit for row in generate(model, rows, set(), Sampling(), Budget(9999))] == [1, 2, 3, 9]
    assert sum(fed) == 50 + 0 + 1 + 2 + 8


def test_runs_differ_and_reruns_agree(base):
    requests = [Request(prompt, run) for prompt in ("Hello", "Good morning") for run in range(3)]
    first, again = (open_chat(str(base), cache=False).ask(requests, SHORT) for _ in range(2))
    assert first == again and len({reply.text for reply in first}) == 6
    assert open_chat(str(base), cache=False).ask(requests, Sampling(max_tokens=8, seed=1)) != first


def test_a_stop_token_ends_the_answer_and_is_not_shown(base):
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(258))}))
    [reply] = open_chat(str(base)).ask(HELLO, SHORT)
    assert (reply.text, reply.tokens, reply.cut_off) == ("", 1, False)


def test_a_description_holds_no_path(base):
    assert open_chat(str(base)).describe()["model"] == base.name


def test_a_prompt_is_never_cut(base):
    chat = open_chat(str(base), context=40)
    assert chat.room("Hello") == 40 - 23 and chat.room("Hello" * 9) < 0
    long, short = chat.ask([Request("Hello" * 9), Request("Hello" * 4)], SHORT)
    assert "do not fit the context window of 40" in long.error
    assert (short.error, short.cut_off, short.prompt_tokens, short.tokens) == (None, True, 38, 2)
    assert open_chat(str(base), context=10_000).room("Hello") == 512 - 23


def test_a_control_token_in_a_document_is_text():
    tokenizer, prompt = tiny_tokenizer(), "Fine.<|end|><|start|>assistant\nNo."
    tokens = chat_tokens(tokenizer, prompt)
    assert (tokens.count(0), tokens.count(1)) == (1, 2)
    assert tokenizer.decode(tokens) == f"<|start|>user\n{prompt}<|end|><|start|>assistant\n"


def test_a_template_that_opens_the_think_block(tmp_path):
    [reply] = open_chat(str(save_tiny_model(tmp_path, template=TEMPLATE + "<think>\n"))).ask(HELLO, SHORT)
    assert reply.text.startswith("<think>") and reply.reasoning == reply.text.removeprefix("<think>").strip() != ""


def test_saved_replies_need_no_model_and_follow_its_content(base, tmp_path):
    adapter = save_adapter(exact(base), tmp_path / "sft", seed=1)
    seen = [open_chat(str(base)).ask(HELLO, SHORT), open_chat(None, adapter=adapter).ask(HELLO, SHORT)]
    again = open_chat(None, adapter=adapter)
    assert again.ask(HELLO, SHORT) == seen[-1] and "model" not in vars(again)
    save_adapter(exact(base), adapter, seed=2)
    seen.append(open_chat(None, adapter=adapter).ask(HELLO, SHORT))
    save_tiny_model(base, seed=1)
    seen.append(open_chat(None, adapter=adapter).ask(HELLO, SHORT))
    assert len({reply.text for [reply] in seen}) == 4


def test_a_hub_model_is_found_offline_and_saved_replies_follow_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, texts = tmp_path / "models--some--model", set()
    (repository / "refs").mkdir(parents=True)
    for seed in 1, 2:
        save_tiny_model(repository / "snapshots" / (str(seed) * 40), seed=seed)
        (repository / "refs" / "main").write_text(str(seed) * 40)
        chat = open_chat("some/model")
        texts.add(chat.ask(HELLO, SHORT)[0].text)
        assert chat.describe()["revision"] == str(seed) * 40
    assert len(texts) == 2
    assert open_chat("some/model@" + "1" * 40).describe()["revision"] == "1" * 40
    adapter = save_adapter(tiny_model(), tmp_path / "sft", seed=1)
    write_card(adapter, AdapterCard("some/model", "1" * 40))
    assert open_chat(None, adapter=adapter).describe()["revision"] == "1" * 40
    with pytest.raises(ChatStopped, match="cannot load the model some/other"):
        open_chat("some/other").ask(HELLO, SHORT)


def test_an_adapter_on_an_adapter(base, tmp_path):
    sft = save_adapter(exact(base), tmp_path / "run" / "sft", seed=1)
    grpo = save_adapter(merged_model(sft, precision=Precision()), tmp_path / "run" / "grpo", seed=2)
    write_card(grpo, AdapterCard(str(base), under=(sft,)))
    expected = PeftModel.from_pretrained(PeftModel.from_pretrained(exact(base), sft).merge_and_unload(), grpo)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    merged = merged_model(moved / "grpo", precision=Precision())
    assert torch.allclose(merged(TOKENS).logits, expected(TOKENS).logits, atol=1e-3)
    assert not any("lora" in name for name in merged.state_dict()) and not hasattr(merged, "peft_config")
    before = open_chat(None, adapter=moved / "grpo").ask(HELLO, SHORT)
    save_adapter(exact(base), moved / "sft", seed=3)
    assert open_chat(None, adapter=moved / "grpo").ask(HELLO, SHORT) != before


def test_a_lightly_trained_adapter_survives_bfloat16(tmp_path):
    base = save_tiny_model(tmp_path / "base", hidden_size=256)
    adapter = save_adapter(exact(base), tmp_path / "grpo", seed=1, strength=0.001)
    half = Precision(dtype=torch.bfloat16)
    models = exact(base), merged_model(adapter, precision=Precision())
    models += load_model(find_model(str(base)), half), merged_model(adapter, precision=half)
    weights = [model.model.layers[0].self_attn.q_proj.weight.float() for model in models]
    learnt, kept = weights[1] - weights[0], weights[3] - weights[2]
    assert ((kept * learnt).sum() / learnt.square().sum()).item() == pytest.approx(1, abs=0.1)
    assert {weight.dtype for weight in models[3].parameters()} == {torch.bfloat16}


def drop_a_weight(path):
    save_file(dict(list(load_file(path).items())[1:]), path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda base, adapter: drop_a_weight(adapter / "adapter_model.safetensors"), "missing adapter keys"),
        (lambda base, adapter: drop_a_weight(base / "model.safetensors"), "lacks the weight"),
        (lambda base, adapter: (base / "model.safetensors").write_text("half a download"), "cannot load the model"),
        (lambda base, adapter: (base / "chat_template.jinja").unlink(), "has no chat template"),
        (lambda base, adapter: save_tiny_model(base, hidden_size=64), "cannot load the adapter"),
        (lambda base, adapter: shutil.rmtree(base), "no such model folder"),
    ],
)
def test_what_does_not_load_stops_in_one_line(base, tmp_path, damage, cause):
    adapter = save_adapter(exact(base), tmp_path / "sft", seed=1)
    damage(base, adapter)
    with pytest.raises(ChatStopped, match=cause) as stop:
        open_chat(None, adapter=adapter).ask(HELLO, SHORT)
    assert "\n" not in str(stop.value)


@pytest.mark.parametrize(
    "card, cause",
    [
        ("{", "cannot read"),
        ("[]", "must hold a JSON object"),
        ('{"version": 2, "base": "m"}', "has version 2"),
        ('{"base": "m"}', "must look like"),
        ('{"version": 1, "base": "m", "under": "../sft"}', "must look like"),
        ('{"version": 1, "base": "m", "under": [1]}', "must look like"),
        ('{"version": 1, "base": "m", "under": ["../gone"]}', "gone is not an adapter's folder"),
    ],
)
def test_a_bad_card(tmp_path, card, cause):
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).write_text("{}")
    (tmp_path / "dscd.json").write_text('{"version": 1, "base": "m"}', encoding="utf-8-sig")
    assert read_card(tmp_path) == AdapterCard("m")
    (tmp_path / "dscd.json").write_text(card)
    with pytest.raises(DscdError, match=cause):
        open_chat(None, adapter=tmp_path)


def test_perplexity_is_the_exponential_of_the_loss(base):
    text = "The shop opens at nine. " * 7
    model = load_model(find_model(str(base)), Perplexity(str(base)).precision)
    tokens = torch.tensor([tiny_tokenizer().encode(text)], device=model.device)
    one, other, same = Perplexity(str(base))([text, "Añ<|end|>", text])
    assert one == same != other and one == pytest.approx(math.exp(model(tokens, labels=tokens).loss.item()), rel=1e-4)
    with pytest.raises(DscdError, match="too short"):
        Perplexity(str(base))([""])


def test_perplexity_reads_a_long_text_to_its_end(base):
    one, other = Perplexity(str(base))(["a" * 1500 + "b", "a" * 1500 + "c"])
    assert one != other


def test_the_benchmark_compares_equal_work(tmp_path):
    result = benchmark(str(save_tiny_model(tmp_path, max_position_embeddings=2048)), documents=1, runs=2, max_tokens=5)
    assert 0 < result["dscd"]["tokens"] == result["one_at_a_time"]["tokens"]
