"""Calls and reasoning reach each template in a form that it holds, and TRL's parsers read the targets back."""

import json
import re
from pathlib import Path

import pytest

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.text import ChatTemplate, build_chat_template, build_text_transform
from hyper_parallel.data.text.conversation import read_conversation
from hyper_parallel.trainer.serving import keep_chat_template
from tests.data.text.corpora import CASES, open_corpus, samples_of, stock
from tests.data.text.tokenizers_offline import byte_tokenizer

Q, A = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}
TIDE, WIND = ({"name": name, "arguments": {"port": "Tromsø"}} for name in ("tide", "wind"))
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"name": name, "description": "A tool.", "parameters": SCHEMA} for name in ("tide", "wind")]
WRITTEN = [{"id": each["name"], **each, "arguments": json.dumps(each["arguments"])} for each in (TIDE, WIND)]
RESULTS = [{"role": "tool", "content": f"Of {name}.", "tool_call_id": name} for name in ("wind", "tide")]
CALLS = {"role": "assistant", "tool_calls": WRITTEN}
TRACE = [Q, CALLS | {"content": "<think>\nAsk.\n</think>\n\n"}, *RESULTS, A | {"reasoning_content": "Add."}, Q, A]
ONE_OF_EACH_HABIT = ["qwen3", "gptoss", "gemma4", "gemma4_v10", "nemotron_3_nano", "llama3_1"]


def case(name):
    return read_conversation(json.loads((CASES / "agents" / f"{name}.jsonl").read_text()))


def template_of(name, tokenizer, **options):
    return build_chat_template(name if name == "chatml" else stock(name), tokenizer, **options)


def targets(rendering):
    return [rendering.text[start:stop] for start, stop in rendering.spans]


def all_stock():
    return sorted(path.stem for path in Path(stock("qwen3")).parent.glob("*.jinja") if "_training" not in path.stem)


def parses_back(name, tokenizer):
    """Whether TRL has a parser for the template. If so, the turns that it reads must be those of TRACE."""
    from trl.chat_template_utils import add_response_schema

    tokenizer.chat_template = Path(stock(name)).read_text()
    try:
        add_response_schema(tokenizer)
    except ValueError:
        return False
    renderings = ChatTemplate(tokenizer).render_turns(read_conversation({"messages": TRACE, "tools": TOOLS}), True)
    lost = {kind for each in renderings for kind in each.unrendered}
    turns = [tokenizer.parse_response(targets(x)[0], prefix=x.text[: x.spans[0][0]]) for x in renderings if x.spans]
    calls = [call["function"] for turn in turns for call in turn.get("tool_calls") or ()]
    said = [(turn.get("reasoning_content") or turn.get("thinking") or "", turn.get("content") or "") for turn in turns]
    said = [tuple(map(str.strip, each)) for each in said]
    assert calls == [TIDE, WIND] or "tool calls" in lost, name
    assert said[-1] == ("", "High."), name
    if "reasoning" not in lost:
        assert (said[0][0], said[-2]) == ("Ask.", ("Add.", "High.")) or "tool calls" in lost, name
    assert "tool results" in lost or re.findall(r"Of (\w+)", renderings[-2].text) == ["tide", "wind"], name
    return True


@pytest.mark.parametrize("name", ONE_OF_EACH_HABIT)
def test_the_targets_parse_back_to_the_same_calls_and_reasoning(name):
    assert parses_back(name, byte_tokenizer())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_so_they_do_under_every_stock_template_that_has_a_parser():
    tokenizer, parsed, failed = byte_tokenizer(), 0, {}
    for name in all_stock():
        try:
            parsed += parses_back(name, tokenizer)
        except (RecordError, AssertionError) as error:
            failed[name] = str(error)[:300]
    print(f"{parsed} templates parse back")
    assert failed == {} and parsed >= 50


@pytest.mark.parametrize(
    "names", [["gemma4_v6", "gptoss", "deepseek_r1_distill"], pytest.param(None, marks=pytest.mark.exhaustive)], ids=str
)
def test_each_turn_comes_after_exactly_the_generation_prompt(tokenizer, names):
    conversation = read_conversation({"messages": [Q, A, Q, A]})
    for name in names or all_stock():
        template = template_of(name, tokenizer)
        for count, rendering in zip((1, 3), template.render_turns(conversation), strict=True):
            prompt, ((start, _),) = template.render_prompt(conversation, count), rendering.spans
            assert rendering.text[:start].rstrip(" ") == prompt.rstrip(" "), name
            assert "High." in targets(rendering)[0], name


def test_the_empty_thought_that_a_prompt_supplies_comes_first_and_is_no_target(tokenizer):
    (rendering,) = template_of("gemma4_v6", tokenizer).render_turns(case("plain_turn"))
    assert rendering.text.endswith("<|turn>model\n<|channel>thought\n<channel|>Hello<turn|>\n")
    assert targets(rendering) == ["Hello<turn|>"]


def test_reasoning_that_a_prompt_opens_is_closed(tokenizer):
    (rendering,) = template_of("deepseek_r1_distill", tokenizer).render_turns(case("plain_turn"))
    assert targets(rendering)[0].startswith("\n</think>\n\nHello")


def test_a_turn_with_reasoning_gets_the_prompt_that_asks_for_it_unless_that_is_switched_off(tokenizer):
    (rendering,) = template_of("gemma4_v10", tokenizer).render_turns(case("inline_think"))
    assert "<|think|>" in rendering.text and rendering.text.count("<channel|>") == 1
    with pytest.raises(RecordError, match="leaves no place"):
        template_of("qwen3", tokenizer, options={"enable_thinking": False}).render_turns(case("inline_think"))


ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
REASONED = ANALYSIS.format("Add them.") + "<|channel|>final<|message|>4<|return|>"
CALLED = ' to=functions.{}<|channel|>commentary json<|message|>{{"port": "Leith"}}<|call|>'
FINAL = "<|channel|>final<|message|>Tide 2, wind 9.<|return|>"


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("harmony_channels", "gptoss", [REASONED]),
        ("inline_think", "gptoss", [REASONED]),
        ("inline_think", "gemma4", ["<|channel>thought\nAdd them.\n<channel|>4<turn|>"]),
        ("inline_think", "llama3_1", ["<think>\nAdd them.\n</think>\n\n4<|eot_id|>"]),
        ("call_with_preamble", "gptoss", [ANALYSIS.format("Use the tool.\n\nLooking.") + CALLED.format("tide")]),
        ("parallel_calls", "gptoss", [CALLED.format("tide"), CALLED.format("wind"), FINAL]),
    ],
)
def test_reasoning_and_calls_go_where_the_template_keeps_them(tokenizer, name, template, expected):
    rendering = template_of(template, tokenizer).render(case(name))
    assert (targets(rendering), rendering.unrendered) == (expected, set())


def test_calls_that_are_given_in_turn_have_their_own_results_and_stay_one_answer(tokenizer):
    template, conversation = template_of("gptoss", tokenizer), case("parallel_calls")
    results = re.findall(r'functions\.(\w+) to=assistant.*?"(\d)"', template.render(conversation).text)
    assert results == [("tide", "2"), ("wind", "9")]
    assert targets(template.render(conversation._replace(untrained=frozenset([1])))) == [FINAL]
    assert len(template.render(conversation._replace(messages=conversation.messages[:4]), "last").spans) == 2
    assert template.render_prompt(conversation, 4).endswith('"9"<|end|><|start|>assistant')


@pytest.mark.parametrize("name", ["chatml", "qwen3"])
def test_arguments_are_decoded_once_and_results_follow_their_calls(tokenizer, name):
    template = template_of(name, tokenizer)
    assert '{"port": "Tromsø"}' in template.render(case("escaped_arguments")).text
    assert template.render(case("results_out_of_order")) == template.render(case("parallel_calls"))
    nested = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": json.dumps({"body": '{"a": "\\u00f8"}'})}]}
    assert json.dumps('{"a": "\\u00f8"}') in template.render(read_conversation({"messages": [Q, nested]})).text


def test_calls_get_ids_where_the_template_ties_results_by_them(tokenizer):
    results = [{"role": "tool", "content": text} for text in "29"]
    conversation = read_conversation({"messages": [Q, CALLS | {"tool_calls": [TIDE, WIND]}, *results, A]})
    assert re.findall(r"response:(\w+)", template_of("gemma4", tokenizer).render(conversation).text) == ["tide", "wind"]
    strict = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ raise_exception('') if c.id | length != 9 }}{{ c.function | tojson }}{{ c.id }}{% endfor %}"
        "<end>{% endfor %}"
    )
    text = ChatTemplate(tokenizer, strict).render(case("parallel_calls")).text
    assert re.findall(r"call\d{5}", text) == ["call00000", "call00001"] * 2


def test_two_messages_of_one_role_are_joined_only_where_the_template_needs_that(tokenizer):
    system = {"role": "system", "content": "Be brief."}
    conversation = read_conversation({"messages": [system, system, Q, Q, A]})
    rendering = template_of("gemma3", tokenizer).render(conversation)
    assert "Be brief.\n\nBe brief.\n\nTide?\n\nTide?" in rendering.text and len(rendering.spans) == 1
    assert template_of("chatml", tokenizer).render(conversation).text.count("<|im_start|>") == 5


def test_text_that_a_template_drops_beside_earlier_calls_is_refused_and_each_turn_keeps_it(tokenizer):
    record = json.loads((CASES / "agents/atif.jsonl").read_text())
    chat = {"tokenizer": tokenizer, "chat_template": stock("gptoss")}
    with pytest.raises(RecordError, match="train_on=each_turn"):
        build_text_transform("chat", **chat)(record)
    (group,) = build_text_transform("chat", train_on="each_turn", **chat)(record)
    assert "Use the tool.\n\nLooking." in tokenizer.decode(group["labels"][group["labels"] >= 0])


@pytest.mark.parametrize("specials", [(), ("<|im_start|>", "<|im_end|>")], ids=["spelt", "a token"])
def test_a_saved_model_stops_where_it_was_taught_to(tmp_path, specials):
    from transformers import GenerationConfig

    tokenizer, model = byte_tokenizer(specials=specials), type("Model", (), {"generation_config": GenerationConfig()})
    dataset = open_corpus("chat", CASES / "agents/plain_turn.jsonl", tmp_path, tokenizer=tokenizer)
    labels = samples_of(dataset)[0]["labels"]
    keep_chat_template(model, tokenizer, dataset)
    config = model.generation_config
    stops = config.stop_strings or tokenizer.convert_ids_to_tokens(config.eos_token_id)
    assert [tokenizer.decode(labels[labels >= 0])] == [f"Hello{stop}" for stop in stops]
