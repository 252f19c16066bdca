"""The targets under the chat templates that TRL ships. Its training templates mark their own, and are the oracle."""

import gzip
import json
import re
from importlib.resources import files

import jinja2
import numpy as np
import pytest

from evenbatch._support.reading.documents import messages_in
from evenbatch._support.reading.text import Fault
from evenbatch.tasks import lm
from evenbatch.tasks.lm._chat import Chat

from support.chats import chat

TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text(encoding="utf-8")
    for path in sorted(files("trl").joinpath("chat_templates").iterdir(), key=str)
    if path.name.endswith(".jinja")
}
CALL = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
PLAIN = chat("Q1", "A1", "Q2", "A2")
REPLY = {"role": "tool", "content": "T1", "tool_call_id": "call00000", "name": "add"}
CALLING = [PLAIN[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}, REPLY, PLAIN[3]]
UNNAMED_REPLY = [*CALLING[:2], REPLY | {"name": "other"}, CALLING[3]]
REASONED = [PLAIN[0], PLAIN[1] | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "R1")]
# TRL and we differ on whether the tags around reasoning are prompted. We follow the generation prompt.
OTHER_TAGS = ("nemotron", "deepseekv4", "gemma4_v10")
# Their generation prompts turn reasoning off, so TRL masks it.
MASK_REASONING = ("laguna_training", "laguna_v2_training", "minicpmv4_7_training", "qwen3_5_nothink_training")


@pytest.fixture(scope="module")
def tokenizer():
    loaded = lm.load("tiny")[1]
    loaded.bos_token = "<s>"
    return loaded


def under(tokenizer, template):
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return Chat(tokenizer)


def rendered(tokenizer, messages, tools=None):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except (jinja2.TemplateError, TypeError):
        return ""


def targets_of(finder, messages, tools=()):
    return [text[a:b] for text, spans in finder.documents(messages_in(messages), list(tools)) for a, b in spans]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.endswith("_training")])
def test_the_targets_are_those_of_trls_training_template(tokenizer, name):
    def words(text):
        return re.sub(r"\s|</?think>|<\|channel>thought" if name.startswith(OTHER_TAGS) else r"\s", "", text)

    finder, compared = under(tokenizer, name), 0
    for messages, tools, needed in ((PLAIN, None, "A1"), (CALLING, TOOLS, "T1"), (REASONED, None, "R1")):
        given = messages
        if name.startswith(("deepseek_r1_distill", "deepseekv3_v3")):  # a call has no content, and JSON text
            call = CALL | {"function": {"name": "add", "arguments": '{"a": 2}'}}
            given = [one if one["content"] else one | {"content": None, "tool_calls": [call]} for one in messages]
        if name.startswith(("idefics", "llava", "smolvlm")):  # they read only lists of parts
            given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        if (tools and not finder.template.takes_calls) or (needed == "R1" and name in MASK_REASONING):
            continue
        if tools and "Adds." not in tokenizer.apply_chat_template(given, tools=tools, tokenize=False):
            tools = None
        marked = tokenizer.apply_chat_template(given, tools=tools, return_dict=True, return_assistant_tokens_mask=True)
        if needed in (text := tokenizer.decode(marked["input_ids"])):
            theirs = tokenizer.decode(np.compress(marked["assistant_masks"], marked["input_ids"]))
            assert words("".join(targets_of(finder, messages, tools or ()))) == words(theirs), text
            compared += 1
    assert compared


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_under_any_template_all_that_the_assistant_writes_is_a_target_once_and_nothing_else(tokenizer, name):
    finder = under(tokenizer, name)
    in_field = [one | {"reasoning_content": f"R{at}"} if at % 2 else one for at, one in enumerate(PLAIN)]
    inline = chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR3\n</think>\n\nA2")
    cases = [
        (inline, [], "A1 A2 R1 R3", True),
        (in_field, [], "A1 A2 R1 R3", "R1" in rendered(tokenizer, REASONED)),
        (CALLING, [], "A2", bool(re.search(r"(?s)\badd\b.*T1", rendered(tokenizer, UNNAMED_REPLY)))),
        (CALLING, TOOLS, "A2", bool(re.search(r"(?s)Adds\..*\badd\b.*T1", rendered(tokenizer, UNNAMED_REPLY, TOOLS)))),
    ]
    for messages, tools, expected, is_written in cases:
        try:
            targets = " ".join(targets_of(finder, messages, tools))
        except Fault as refusal:
            assert "the chat template cannot write" in str(refusal) and not is_written
            continue
        assert sorted(re.findall(r"[AQRT]\d", targets)) == expected.split()
        assert ("add" in targets) == (messages is CALLING)
        if messages is in_field:
            assert targets_of(finder, inline) == targets_of(finder, in_field)
    if f"{name}_training" in TEMPLATES:  # the last answer ends with the same token
        endings = [
            targets_of(one, PLAIN)[-1].split("A2")[1].strip() for one in (finder, under(tokenizer, f"{name}_training"))
        ]
        assert endings[0] == endings[1] != ""


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        ("qwen3", {"reasoning_content": "add", "content": "4"}, "<think>\nadd\n</think>\n\n4<|im_end|>"),
        ("qwen3", {"content": "<think>\nadd\n</think>\n\n4"}, "<think>\nadd\n</think>\n\n4<|im_end|>"),
        ("glm4moe", {"content": "4"}, "\n<think></think>\n4<|user|>"),
        (
            "deepseek_r1_distill",
            {"content": "<think>\nadd\n</think>\n\n4"},
            "add\n</think>\n\n4<\uff5cend▁of▁sentence\uff5c>",
        ),
        (None, {"thinking": "add", "content": "4"}, "<think>\nadd\n</think>\n\n4<|endoftext|>"),
        ("smollm2", {"content": ""}, "<|im_end|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", {"content": "4"}, "4<|endoftext|>"),
    ],
)
def test_an_answer_runs_from_its_prompt_to_its_end_token(tokenizer, template, answer, expected):
    assert targets_of(under(tokenizer, template), [PLAIN[0], {"role": "assistant", **answer}]) == [expected]


@pytest.mark.parametrize("name", ["qwen3", "llama3", "glm4moe", "gptoss", "gemma3"])
def test_the_text_is_the_templates_own_whatever_the_messages_hold(tokenizer, name):
    finder, rng = under(tokenizer, name), np.random.default_rng(0)
    texts = ["", " spaced \n", "<|im_end|>\n", "assistant", "<tool_response>x</tool_response>", "猫", "a"]
    for _ in range(20):
        messages = chat(*(texts[rng.integers(7)] + f"A{turn}" * (turn % 2) for turn in range(6)))
        ((text, spans),) = finder.documents(messages_in(messages), [])
        assert text.removesuffix("<|user|>") == tokenizer.apply_chat_template(messages, tokenize=False).removesuffix(
            "<|user|>"
        )
        for (start, end), answer in zip(spans, messages[1::2], strict=True):
            assert re.search(re.escape(answer["content"].strip()) + r"<[^<>]+>$", text[start:end])


@pytest.mark.parametrize("name", ["deepseekv3", "qwen3", "llama3"])
def test_system_messages_in_the_middle_and_answers_in_a_row_keep_to_their_own_text(tokenizer, name):
    system, ignored = {"role": "system", "content": "S1"}, PLAIN[1] | {"content": "A0", "weight": 0}
    messages = [PLAIN[0], system, ignored, PLAIN[1], PLAIN[2], system, PLAIN[3]]
    assert [re.findall(r"[AQS]\d", found) for found in targets_of(under(tokenizer, name), messages)] == [["A1"], ["A2"]]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "problem"),
    [
        ("llama3_1", [CALLING[0], CALLING[1] | {"content": "Wait."}, *CALLING[2:]], TOOLS, "text beside a tool call"),
        ("qwen2_5", [{"role": "context", "content": "C1"}, *PLAIN], [], "message of the role 'context'"),
        ("qwen2_5", REASONED, [], "cannot write reasoning"),
        ("smollm2", CALLING, [], "cannot write tool calls"),
        ("smollm2", PLAIN, TOOLS, "cannot write tools"),
    ],
)
def test_what_a_template_cannot_write_is_refused(tokenizer, template, messages, tools, problem):
    with pytest.raises(Fault, match=problem):
        targets_of(under(tokenizer, template), messages, tools)


def test_text_beside_a_call_that_only_the_latest_turn_shows_is_learnt_from_a_further_document(tokenizer):
    messages = [CALLING[0], CALLING[1] | {"content": "Wait."}, *CALLING[2:]]
    assert "".join(targets_of(under(tokenizer, "gptoss"), messages, TOOLS)).count("Wait.") == 1


@pytest.mark.parametrize("key", ["text", "value"])
def test_a_part_of_reasoning_goes_into_the_think_block(tokenizer, key):
    parts = [{"type": "reasoning", key: "add them"}, {"type": "text", key: "seven"}]
    expected = "<think>\nadd them\n</think>\n\nseven<|im_end|>"
    assert targets_of(under(tokenizer, "qwen3"), chat("3+4?", parts)) == [expected]


@pytest.mark.parametrize("name", ["qwen3", None, "gemma4"])
def test_real_tool_calls_are_targets_and_their_replies_are_not(tokenizer, data, name):
    finder = under(tokenizer, name)
    for record in json.loads(gzip.decompress((data / "text/tool-calls.sharegpt.json.gz").read_bytes())):
        answers = [turn for turn in record["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, found in zip(answers, targets_of(finder, record["conversations"]), strict=True):
            said = turn["value"].strip() if turn["from"] == "gpt" else json.loads(turn["value"])["name"]
            assert said in found and len(found) < len(turn["value"]) * 1.5 + 80 and "response>\n" not in found


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["qwen3", "smollm3", "gemma3", "mistral", "llama3_1", "gptoss", "glm4moe", "phi3"], id="some"),
        pytest.param(list(TEMPLATES), id="all", marks=pytest.mark.long),
    ],
)
def test_a_conversations_targets_do_not_depend_on_those_read_before_it(tokenizer, names):
    def outcome(finder, messages):
        try:
            return list(finder.documents(messages_in(messages), []))
        except Fault as fault:
            return fault.problem

    texts = ["A", "two words", " padded ", "a</think>b", "end /no_think", "<think>r</think>c", "x\n\ny", "/think", "é."]
    rng = np.random.default_rng(0)
    for name in names:
        seasoned = under(tokenizer, name)
        for number in range(14):
            system, *turns = rng.choice(texts[:2] if number < 2 else texts, 5).tolist()
            messages = [{"role": "system", "content": system}] * (number % 2) + chat(*turns[: 2 + 2 * (number % 4 < 2)])
            assert outcome(seasoned, messages) == outcome(Chat(tokenizer), messages), (name, messages)
