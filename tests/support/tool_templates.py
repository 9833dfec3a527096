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

_PLAIN_VALUE = "{{ value if value is string else value | tojson }}"
_ARGUMENTS = "{% for key, value in call.function.arguments | items %}"
_GEMMA_VALUE = """{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}"""
_HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort }} {{ tools | tojson }}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set function = m.tool_calls[0].function %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ function.name }}<|channel|>commentary json<|message|>{{ function.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

TEMPLATES_BY_FORMAT = {
    "Hermes": TOOL_TEMPLATES["hermes"] + "{# <think> #}",
    "Qwen XML": _each(
        "<tool_call>{{ '\\n' }}<function={{ call.function.name }}>\n"
        f"{_ARGUMENTS}<parameter={{{{ key }}}}>\n{_PLAIN_VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>"
    ),
    "GLM": _each(
        "{# <think> #}<tool_call>{{ call.function.name }}"
        f"{_ARGUMENTS}<arg_key>{{{{ key }}}}</arg_key><arg_value>{_PLAIN_VALUE}</arg_value>{{% endfor %}}</tool_call>"
    ),
    "Gemma 4": _each(
        "{# <channel|> #}<|tool_call>call:{{ call.function.name }}{{ '{' }}"
        f"{_ARGUMENTS}{{{{ key }}}}:{_GEMMA_VALUE}{{{{ ',' if not loop.last }}}}{{% endfor %}}}}<tool_call|>"
    ),
    "Granite": _TOOLS
    + "Call with <|tool_call|>.{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}"
    + _REPLY,
    "Harmony": _HARMONY,
}
