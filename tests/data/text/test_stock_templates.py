"""Every template that ships in trl, against two references that share no code with ours.

One is the definition of a target, checked with words that occur once. The other is the template's tagged twin.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from hyper_parallel.data.errors import UserError
from hyper_parallel.data.text import ChatTemplate
from hyper_parallel.data.text.conversation import read_conversation
from hyper_parallel.data.text.template_probing import ProbedTemplate
from tests.data.text.tokenizers_offline import byte_tokenizer

if find_spec("trl") is None:
    pytest.skip("trl is not installed", allow_module_level=True)
FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
STOCK = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
NAMED = ["qwen2_5", "qwen3", "llama3", "llama3_1", "gemma3", "mistral", "phi3", "phi4", "deepseekv3", "gptoss"]
ONE_OF_EACH_LAYOUT = ["cohere", "deepseek_r1_distill", "diffusion_gemma", "glm4moe", "olmo3_instruct", "smolvlm"]
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, arguments=None):
    function = {"name": f"Own{number}", "arguments": arguments or {"city": f"Own{number}1"}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05}"}


SYSTEM = {"role": "system", "content": "Other0"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Other8"}}}
TOOLS = [{"type": "function", "function": {"name": "Other7", "description": "Other9", "parameters": PARAMETERS}}]
# The assistant's words are Own<n>, and everyone else's are Other<n>.
CASES = {
    "one turn": [user("Other1"), assistant("Own1")],
    "system": [SYSTEM, user("Other1"), assistant("Own1"), user("Other2"), assistant("Own2")],
    "spaces": [
        user(" Other1\n"),
        assistant("\n Own1 é\n\nOwn3 \n"),
        user("Other2 "),
        assistant(" Own2\n"),
        user("Other3"),
    ],
    "reasoning": [
        *(user("Other1"), assistant("Own1", reasoning_content="Own3")),
        *(user("Other2"), assistant("Own2", reasoning_content="Own4")),
    ],
    "inline reasoning": [
        *(user("Other1"), assistant("<think>\nOwn3\n</think>\n\nOwn1")),
        *(user("Other2"), assistant("<think>\nOwn4\n</think>\n\nOwn2")),
    ],
    "call": [user("Other1"), assistant("", tool_calls=[call(5)]), result(5, "Other2"), assistant("Own1")],
    "last call": [user("Other1"), assistant("Own1"), user("Other2"), assistant("Own2", tool_calls=[call(5)])],
    "parallel calls": [
        *(user("Other1"), assistant("Own2", tool_calls=[call(5), call(6)])),
        *(result(5, "Other2"), result(6, "Other3"), assistant("Own1")),
    ],
    "chained calls": [
        *(user("Other1"), {"role": "assistant", "tool_calls": [call(5, json.dumps({"city": "Own51"}))]}),
        *(result(5, "Other2"), {"role": "assistant", "tool_calls": [call(6)]}, result(6, "Other3"), assistant("Own1")),
    ],
    "empty result": [user("Other1"), assistant("Own2", tool_calls=[call(5)]), result(5, ""), assistant("Own1")],
    "empty turns": [user("Other1"), assistant(""), user(""), assistant("Own1"), user(""), assistant("Own2")],
    "two answers": [user("Other1"), assistant("Own1"), assistant("Own2"), user("Other2"), assistant("Own3")],
}


@cache
def plain_tokenizer():
    return byte_tokenizer()


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def template_of(name):
    return ChatTemplate(plain_tokenizer(), source_of(name), date="today")


@cache
def dialect_of(name):
    return ProbedTemplate(plain_tokenizer(), source_of(name), {})


def conversation_of(case):
    return read_conversation({"messages": CASES[case], "tools": TOOLS if "call" in case else None})


@cache
def rendering_of(name, case):
    """None where the template itself refuses the case; an error where we do."""
    conversation = conversation_of(case)
    try:
        return template_of(name).render(conversation)
    except UserError as error:
        return None if own_text(name, CASES[case], conversation.tools) is None else error


def own_text(name, messages, tools=None):
    """The tokenizer's rendering of the messages as they are, or else with content as parts; None if it has none."""
    as_parts = [each | {"content": [{"type": "text", "text": each.get("content", "")}]} for each in messages]
    for form in (messages, as_parts):
        with suppress(Exception):
            text = plain_tokenizer().apply_chat_template(form, tools, chat_template=source_of(name), tokenize=False)
            if "Other1" in text:
                return text
    return None


def twin_of(name, case):
    """The text that the template's twin gives, and the spans that it tags."""
    conversation = conversation_of(case)
    try:
        (text,), (spans,) = render_jinja_template(
            [dialect_of(name).adapt(conversation)],
            tools=conversation.tools,
            chat_template=source_of(f"{name}_training"),
            return_assistant_tokens_mask=True,
            **plain_tokenizer().special_tokens_map,
        )
    except Exception:
        return None, []
    return text, spans


def covered(spans):
    return {at for start, stop in spans for at in range(start, stop)}


def faults_by_definition(case, text, spans):
    targets = covered(spans)
    seen = set()
    for word in re.finditer(r"Own\d+|Other\d+", text):
        inside = covered([word.span()]) <= targets
        # A function's name comes again in the header of its result.
        if word[0].startswith("Own") and not inside and word[0] not in seen:
            yield f"{word[0]} is no target"
        if word[0].startswith("Other") and covered([word.span()]) & targets:
            yield f"{word[0]} is a target"
        seen.add(word[0])
    for start, stop in spans:
        turn = text[start:stop]
        if "Own" not in turn:
            yield f"the empty turn {turn!r} is a target"
        if re.search(
            r"(?i)\b(assistant|model|chatbot_token|user|system)\b", turn.partition("Own")[0].replace("to=user", "")
        ):
            yield f"{turn!r} starts with a header"
        closed = not turn.endswith("</think>") and re.search(rf"({TAG})$", turn)
        if not closed and case != "two answers" and stop not in targets and stop < len(text.rstrip()):
            yield f"{turn!r} has no end of turn"
        if closed and len(re.findall(rf"{re.escape(closed[1])}", turn.rpartition("Own")[2])) > 1:
            yield f"{turn!r} runs past its end"


def faults_by_twin(text, spans, twin):
    """Twins follow conventions of their own, so these kinds of difference are allowed, in any template."""
    ours = covered(spans)
    differing = ours ^ covered(twin)
    # Twins train on turns that hold nothing of the assistant's, and on an end-of-text after the last turn.
    differing -= covered(span for span in twin if "Own" not in text[slice(*span)] and not covered([span]) & ours)
    # They disagree on whether the prompt supplies the thinking tags, and on whether reasoning is trained.
    differing -= covered(tag.span() for tag in re.finditer("</?think>", text))
    differing -= ours & covered(thought.span() for thought in re.finditer("(?s)<think>.*?</think>", text))
    # They take in the white space between turns.
    if rest := "".join(text[at] for at in sorted(differing)).split():
        yield f"differs from its twin in {' '.join(rest)!r}"


@cache
def verdict_of(name):
    """`right`, `refused` or `wrong`; the reasons; and how many cases were compared with the twin."""
    faults, refusals, compared = [], [], 0
    for case in CASES:
        rendering = rendering_of(name, case)
        if isinstance(rendering, UserError):
            refusals.append(f"{case}: {rendering}")
        elif rendering is not None:
            text, spans, *_ = rendering
            found = list(faults_by_definition(case, text, spans))
            is_own = text == own_text(name, CASES[case])
            # Reasoning is moved to where the template keeps it. test_template_habits.py parses it back.
            if not is_own and "reasoning" in case and "Own4" in text:
                is_own = text == rendering_of(name, "reasoning").text
            if "call" not in case and case != "empty result" and not is_own:
                found.append("is not the tokenizer's own text")
            twin_text, twin = twin_of(name, case)
            if twin_text not in (None, text) and name in NAMED:
                # This twin also changes the text, as by keeping all reasoning, so we are run on its source instead.
                text, spans, *_ = template_of(f"{name}_training").render(conversation_of(case))
            if twin_text == text:
                compared += 1
                found += faults_by_twin(text, spans, twin)
            faults += [f"{case}: {fault}" for fault in found]
    return ("wrong" if faults else "refused" if refusals else "right"), faults + refusals, compared


@pytest.mark.slow
@pytest.mark.exhaustive
def test_no_template_is_masked_wrongly_and_only_one_is_ever_refused():
    verdicts = {name: verdict_of(name) for name in STOCK}
    counts = Counter(verdict for verdict, _, _ in verdicts.values())
    compared = sum(compared for _, _, compared in verdicts.values())
    print(f"{len(STOCK)} templates: {dict(counts)}; {compared} conversations compared with a twin")
    assert {name: reasons for name, (verdict, reasons, _) in verdicts.items() if verdict == "wrong"} == {}
    assert [name for name, (verdict, _, _) in verdicts.items() if verdict == "refused"] == ["diffusion_gemma"]
    assert counts["right"] == 107, "trl ships other templates now: update this count and docs/chat.md"
    assert compared >= 3 * len(STOCK)


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT)
def test_a_template_with_an_unusual_layout_is_masked_rightly_or_refused(name):
    verdict, reasons, _ = verdict_of(name)
    assert verdict == ("refused" if name == "diffusion_gemma" else "right"), reasons


@pytest.mark.parametrize("name", NAMED)
def test_a_well_known_template_agrees_with_its_twin(name):
    verdict, reasons, compared = verdict_of(name)
    assert verdict != "wrong" and compared >= 4, reasons
    assert not any(isinstance(rendering_of(name, case), UserError) for case in ("system", "reasoning", "call"))


def test_the_references_notice_a_mask_that_is_off():
    text, spans, *_ = rendering_of("qwen2_5", "system")
    _, twin = twin_of("qwen2_5", "system")
    header, stop = len("assistant\n"), len("<|im_end|>")
    for wrong in ([(a - header, b) for a, b in spans], [(a, b - stop) for a, b in spans], spans[1:]):
        assert list(faults_by_definition("system", text, wrong))
        assert list(faults_by_twin(text, wrong, twin))


@pytest.mark.parametrize("name", NAMED)
def test_ids_are_the_tokenizers_own_and_the_targets_spell_the_spans(name):
    tokenizer = byte_tokenizer(adds="<s> $A", specials=sorted(set(re.findall(TAG, source_of(name)))))
    template = ChatTemplate(tokenizer, source_of(name), date="today")
    conversation = conversation_of("spaces")
    ids, mask = template.encode(conversation)
    text, spans, *_ = template.render(conversation)
    own = tokenizer.apply_chat_template(CASES["spaces"], chat_template=source_of(name), return_dict=False)
    assert ids.tolist() == own
    assert tokenizer.decode(ids[mask]).split() == "".join(text[start:stop] for start, stop in spans).split()


@pytest.mark.parametrize(
    "names",
    [[name for name in NAMED if name in STOCK], pytest.param(STOCK, marks=[pytest.mark.slow, pytest.mark.exhaustive])],
    ids=["well known", "all"],
)
def test_data_that_quotes_the_template_moves_no_target(names):
    """Each message holds a whole rendered exchange, special tokens included. Its targets grow by just that."""
    refused = set()
    for name in names:
        quote = rendering_of(name, "one turn").text
        quote = re.sub(r"</?think>|Own1|Other1", "", quote[quote.index("Other1") :]).strip()
        exchanges = [
            (
                lambda said: [
                    user(f"Other1{said}"),
                    assistant(f"Own1{said}Own3"),
                    user(f"{said}Other2"),
                    assistant("Own2"),
                ]
            ),
            (
                lambda said: [
                    *(user("Other1"), assistant("", tool_calls=[call(5, {"city": f"Own51{said}Own52"})])),
                    *(result(5, f"Other2{said}"), assistant("Own1")),
                ]
            ),
        ]
        for exchange in exchanges:
            try:
                renderings = [
                    template_of(name).render(read_conversation({"messages": exchange(said)})) for said in ("-", quote)
                ]
            except UserError:
                if own_text(name, exchange(quote)) is not None:
                    refused.add(name)
                continue
            clean, quoting = (
                [re.sub(r"(?s)(Own1|Own51).+(Own3|Own52)", "", text[start:stop]) for start, stop in spans]
                for text, spans, *_ in renderings
            )
            assert quoting == clean, name
    assert sorted(refused) == []
