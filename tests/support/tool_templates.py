"""Small chat templates that write tools as each family of models does."""

_TOOLS = "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_REPLY = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def _with_calls(calls):
    turn = (
        "<|turn|>{{ message.role }}\n{{ message.content }}{% if message.tool_calls %}" + calls + "{% endif %}"
    )
    return _TOOLS + "{% for message in messages %}" + turn + "<|end|>{% endfor %}" + _REPLY


def _each(call):
    return _with_calls("{% for call in message.tool_calls %}" + call + "{% endfor %}")


TOOL_TEMPLATES = {
    "hermes": _each("<tool_call>\n{{ call.function | tojson }}\n</tool_call>"),
    "mistral_listed": _with_calls(
        "{% if message.tool_calls[0].id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
        "[TOOL_CALLS]{{ message.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "mistral_named": _each(
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    ),
    "llama3": _each("{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}"),
}
UNKNOWN_FORMAT = _each("{{ call.function.name }}({{ call.function.arguments }})")
