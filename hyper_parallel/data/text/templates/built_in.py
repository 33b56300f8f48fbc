"""Chat templates for base models. Both render tools, tool calls, tool results and reasoning."""

_TOOLS = (
    r"{% set listing %}You can call these tools:{{ '\n' }}<tools>"
    r"{% for tool in tools or [] %}{{ '\n' + tool | tojson }}{% endfor %}{{ '\n' }}</tools>{% endset %}"
    r"{% if tools and messages[0].role != 'system' %}"
    r"{% set messages = [{'role': 'system', 'content': ''}] + messages %}"
    r"{% endif %}"
)
_BODY = (
    r"{% if message['reasoning_content'] %}"
    r"{{ '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}{% endif %}"
    r"{{ content }}"
    r"{% if tools and loop.first %}{{ ('\n\n' if content else '') + listing }}{% endif %}"
    r"{% for call in message['tool_calls'] or [] %}"
    r"{{ ('\n' if content or not loop.first else '') + '<tool_call>\n' }}"
    r"{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '\n</tool_call>' }}"
    r"{% endfor %}"
)

BUILT_IN_TEMPLATES = {
    "chatml": (
        _TOOLS + r"{% for message in messages %}{% set content = message['content'] %}"
        r"{{ '<|im_start|>' + message['role'] + '\n' }}" + _BODY + r"{{ '<|im_end|>\n' }}{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "plain": (
        _TOOLS + r"{% for message in messages %}{% set answers = message['role'] == 'assistant' %}"
        r"{% set content = message['content'].removesuffix(eos_token) if answers else message['content'] %}"
        r"{{ ('' if loop.first else '\n\n') + message['role'] | capitalize + ': ' }}"
        + _BODY
        + r"{% if answers %}{{ eos_token }}{% endif %}{% endfor %}"
        r"{% if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"
    ),
}
