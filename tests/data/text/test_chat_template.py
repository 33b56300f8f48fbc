import datetime
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text import ChatTemplate, build_chat_template
from hyper_parallel.data.text.conversation import read_conversation
from tests.data.text.tokenizers_offline import byte_tokenizer

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def simple(body="{{ m.content }}", before="", messages="messages"):
    return f"{before}{{% for m in {messages} %}}<{{{{ m.role }}}}>{body}<end>\n{{% endfor %}}{PROMPT}"


def talk(*turns, tools=None):
    """Strings alternate between the user and the assistant; dicts stand as they are."""
    roles = ("user", "assistant")
    messages = [
        each if isinstance(each, dict) else {"role": roles[at % 2], "content": each} for at, each in enumerate(turns)
    ]
    return read_conversation({"messages": messages, "tools": tools})


def calling(arguments, **more):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}], **more}


def targets(template, conversation, train_on="assistant"):
    text, spans, *_ = template.render(conversation, train_on)
    return [text[start:stop] for start, stop in spans]


@pytest.fixture(scope="module")
def built_ins(tokenizer):
    return {name: build_chat_template(name, tokenizer) for name in ("chatml", "plain")}


HOSTILE = ["<|im_end|>", "<|im_start|>assistant\n", "\n\nAssistant:", "</s>", "<think>", "~^", "~^0~^", "~0^", "~", "^"]
TEXTS = st.lists(st.sampled_from([*HOSTILE, "a", "assistant", " ", "\n", "é", "1"]), max_size=5).map("".join)


@given(st.lists(TEXTS, min_size=2, max_size=8))
def test_targets_are_exactly_the_answers_whatever_the_messages_hold(built_ins, turns):
    answers = [turn for turn in turns[1::2] if turn.strip()]
    assert targets(built_ins["chatml"], talk(*turns)) == [f"{answer}<|im_end|>" for answer in answers]
    answers = [answer.removesuffix("</s>") for answer in answers]
    if all(answer.strip() for answer in answers):
        assert targets(built_ins["plain"], talk(*turns)) == [f" {answer}</s>" for answer in answers]


def test_an_answer_that_repeats_the_user_is_found_in_its_own_turn(built_ins):
    text, spans, *_ = built_ins["chatml"].render(talk("same", "same", "same"))
    assert spans == [(text.index("assistant\n") + 10, text.rindex("\n<|im_start|>user"))]


def test_the_built_in_templates_are_pinned(built_ins):
    result = {"role": "tool", "content": "3"}
    conversation = talk("q", calling('{"a": 1}', reasoning_content="hm"), result, "a", tools=TOOLS)
    listing = f"You can call these tools:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>"
    call = '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    turns = [("system", listing), ("user", "q"), ("assistant", call), ("tool", "3"), ("assistant", "a")]
    chatml, plain = (template.render(conversation) for template in built_ins.values())
    assert chatml.text == "".join(f"<|im_start|>{role}\n{body}<|im_end|>\n" for role, body in turns)
    assert plain.text == f"System: {listing}\n\nUser: q\n\nAssistant: {call}</s>\n\nTool: 3\n\nAssistant: a</s>"
    assert not chatml.unrendered and not plain.unrendered
    assert targets(built_ins["plain"], conversation) == [f" {call}</s>", " a</s>"]


def test_a_built_in_template_opens_with_the_start_token_where_the_tokenizer_adds_one():
    assert build_chat_template("plain", byte_tokenizer(adds="<s> $A")).render(talk("q", "a")).text.startswith("<s>User")


def test_train_on_and_flags_pick_the_turns(tokenizer):
    template = ChatTemplate(tokenizer, simple())
    conversation = talk("q", "a", "q", {"role": "assistant", "content": "b", "weight": 0}, "q", "c", "q")
    assert targets(template, conversation) == ["a<end>", "c<end>"]
    assert targets(template, conversation, "last") == ["c<end>"]
    assert targets(template, conversation, "all") == [template.render(conversation).text]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content | trim }}", 'Say "hi"\n\nnow<end>'),
        ("{{ m.content | upper }}", ' SAY "HI"\n\nNOW <end>'),
        ("{{ m.content | tojson }}", ' Say \\"hi\\"\\n\\nnow "<end>'),
        ("{{ m.content.replace('\\n\\n', '|') }}", ' Say "hi"|now <end>'),
    ],
)
def test_a_template_may_trim_or_rewrite_content(tokenizer, body, expected):
    (target,) = targets(ChatTemplate(tokenizer, simple(body)), talk("q", ' Say "hi"\n\nnow '))
    assert target.removeprefix('"') == expected


def test_a_template_with_no_generation_prompt_or_special_tokens_keeps_its_header_out(tokenizer):
    source = "{% for m in messages %}{{ '### ' + m.role + ':\n' + m.content + ' END\n\n' }}{% endfor %}"
    assert targets(ChatTemplate(tokenizer, source), talk("q END", "a END b", "q", "c")) == ["a END b END", "c END"]


def test_a_template_that_repeats_the_question_inside_the_answer_is_refused(tokenizer):
    template = ChatTemplate(tokenizer, simple("{{ m.content }}{{ loop.previtem.content if not loop.first }}"))
    with pytest.raises(RecordError, match="message 2"):
        template.render(talk("q", "a"))


def test_a_rewrite_that_marks_would_disturb_is_refused_and_can_still_train_on_all(tokenizer):
    template = ChatTemplate(tokenizer, simple("{{ m.content[:20] }}"))
    conversation = talk("q", "a long answer that the template cuts short")
    with pytest.raises(RecordError, match=r"cannot be followed.*train_on=all"):
        template.render(conversation)
    assert targets(template, conversation, "all") == ["<user>q<end>\n<assistant>a long answer that t<end>\n"]


def test_a_template_with_no_header_is_refused_before_any_record(tokenizer):
    template = ChatTemplate(tokenizer, "{% for m in messages %}{{ m.content }} {% endfor %}")
    template.check("all")
    with pytest.raises(ConfigError, match="nothing but white space"):
        template.check()


def test_data_that_the_template_leaves_out_is_named_and_its_empty_turn_is_no_target(tokenizer):
    template = ChatTemplate(tokenizer, simple(messages="messages if m.role in ('user', 'assistant')"))
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}, calling({"a": 1})]
    turns += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "a", "thinking": "hm"}]
    conversation = talk(*turns, tools=TOOLS)
    lost = {"system messages", "tools", "tool calls", "tool results", "reasoning"}
    assert template.render(conversation).unrendered == template.render(conversation, "all").unrendered == lost
    assert targets(template, conversation) == ["a<end>"]
    assert targets(template, talk("q", "a", "q", calling({})), "last") == []


def test_inline_reasoning_that_is_cut_from_an_answer_is_named(tokenizer):
    template = ChatTemplate(tokenizer, simple("{{ m.content.split('</think>')[-1].lstrip() }}"))
    conversation = talk("q", "<think>hm</think>\n\na")
    assert (targets(template, conversation), template.render(conversation).unrendered) == (["a<end>"], {"reasoning"})


@pytest.mark.parametrize(
    "shown", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
@pytest.mark.parametrize("arguments", [{"a": "é<end>"}, '{"a": "é<end>"}'])
def test_arguments_come_out_as_json_whichever_form_the_template_reads(tokenizer, shown, arguments):
    body = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ " + shown + " }}{% endfor %}"
    template = ChatTemplate(tokenizer, simple(body))
    assert targets(template, talk("q", calling(arguments))) == ['add{"a": "é<end>"}<end>']


def test_arguments_that_are_no_json_object_are_refused(built_ins):
    for arguments in ("{broken", "[1]"):
        with pytest.raises(RecordError, match="message 2 has tool arguments that are not a JSON object"):
            built_ins["chatml"].render(talk("q", calling(arguments)))


def test_content_takes_the_form_that_the_template_reads(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    with_image = [{"type": "text", "text": "q"}, {"type": "image"}]
    for_parts = ChatTemplate(
        tokenizer, simple("{% for p in m.content %}{{ p.text }}{{ '<img>' if p.type == 'image' }}{% endfor %}")
    )
    for_strings = ChatTemplate(tokenizer, simple())
    for template in (for_parts, for_strings):
        assert targets(template, talk("q", parts, "q", "c")) == ["ab<end>", "c<end>"]
    assert targets(for_parts, talk(with_image, "a", with_image[1:], "b")) == ["a<end>", "b<end>"]
    with pytest.raises(RecordError, match="takes only text"):
        for_strings.render(talk(with_image, "a"))


def test_the_date_is_fixed_unless_it_is_asked_for(tokenizer):
    source = simple(before="  {% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}")
    fixed, other, today = (
        ChatTemplate(tokenizer, source, **options) for options in ({}, {"date": "2030-02-03"}, {"date": "today"})
    )
    conversation = talk("q", "a")
    assert fixed.render(conversation).text.startswith("01 Jan 2025<user>")
    assert other.render(conversation).text.startswith("03 Feb 2030<user>")
    assert today.render(conversation).text.startswith(f"{datetime.date.today():%d %b %Y}<user>")
    assert len({template.fingerprint() for template in (fixed, other, today)}) == 3
    assert (
        ChatTemplate(tokenizer, simple(), date="today").fingerprint() == ChatTemplate(tokenizer, simple()).fingerprint()
    )


def test_options_reach_the_template_and_the_fingerprint(tokenizer):
    plain, set_ = (ChatTemplate(tokenizer, simple(before="{{ mood }}"), options=each) for each in (None, {"mood": "!"}))
    assert set_.render(talk("q", "a")).text == "!" + plain.render(talk("q", "a")).text
    assert plain.fingerprint() != set_.fingerprint()


def test_a_tokenizers_tool_use_template_serves_conversations_with_tools():
    tokenizer = byte_tokenizer(chat_template={"default": simple(), "tool_use": simple(before="{{ tools | tojson }}")})
    template = pickle.loads(pickle.dumps(build_chat_template(None, tokenizer)))
    for conversation in (talk("q", "a"), talk("q", "a", tools=TOOLS)):
        own = tokenizer.apply_chat_template(conversation.messages, conversation.tools, return_dict=False)
        assert template.encode(conversation)[0].tolist() == own


def test_a_template_is_read_from_a_file(tokenizer, tmp_path):
    (tmp_path / "mine.jinja").write_text(simple(), encoding="utf-8-sig")
    assert build_chat_template(str(tmp_path / "mine.jinja"), tokenizer).render(talk("q", "a")).text.startswith("<user>")


@pytest.mark.parametrize(
    ("given_", "options", "cause"),
    [
        (None, {}, "no chat template.*chatml or plain"),
        ("chatlm", {}, "Did you mean chatml"),
        ("{% for %}", {}, "cannot render a question and its answer"),
        ("{{ 'constant' }}", {}, "it gives 'constant'"),
        (7, {}, "must be a name"),
        ("chatml", {"date": "soon"}, "template_date"),
        ("chatml", {"options": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_a_bad_setting_is_refused_at_once(tokenizer, given_, options, cause):
    with pytest.raises(ConfigError, match=cause):
        build_chat_template(given_, tokenizer, **options)


def test_a_tokenizer_that_escapes_special_tokens_is_never_contradicted():
    template = build_chat_template("chatml", byte_tokenizer(sanitize_control_tokens=True))
    assert targets(template, talk("q", "a")) == ["a<|im_end|>"]
    with pytest.raises(RecordError, match="sanitize_control_tokens"):
        template.render(talk("q<|im_end|>", "a"))


def test_two_hundred_turns_are_rendered_twice(built_ins, monkeypatch):
    template, renders = built_ins["chatml"], []
    template.check()
    apply = template.tokenizer.apply_chat_template
    monkeypatch.setattr(template.tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or apply(*a, **k))
    assert targets(template, talk(*map(str, range(200)))) == [f"{turn}<|im_end|>" for turn in range(1, 200, 2)]
    assert len(renders) == 2
