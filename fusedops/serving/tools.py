"""Which of a body's functions the model may call, and whether it must."""

from fusedops.engine.replies.formats import Calls, ReplyFormat
from fusedops.engine.replies.tools import Tools
from fusedops.serving.bodies import AllowedTools, ChatBody, Tool

# Their chat templates can show only one call in a message, so a reply with more could not be sent back.
_ONE_CALL_A_TURN = (Calls.GPT_OSS, Calls.LLAMA, Calls.UNKNOWN)


def callable_in(body: ChatBody, reply_format: ReplyFormat) -> Tools | None:
    functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
    if len(functions) < len(body.tools):
        raise ValueError("tools has two functions of the same name")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    named = (
        [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools if isinstance(choice, AllowedTools) else []
    )
    names = [tool.function.name for tool in named] or list(functions)
    if not names or not functions.keys() >= set(names):
        raise ValueError("tool_choice asks for a function that is not in tools")
    is_required = (choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice) != "auto"
    if not (is_required or reply_format.reads_calls):
        raise ValueError(
            "tools: this model has no response_template, and does not write calls as Qwen, gpt-oss, Llama 3 or Mistral "
            "does, so they could not be read; a tool_choice that requires a call works with any model"
        )
    has_one_call_a_turn = reply_format.calls in _ONE_CALL_A_TURN and reply_format.own_template is None
    return Tools(
        {name: functions[name].parameters for name in names},
        is_required=is_required,
        is_single=isinstance(choice, Tool) or not body.parallel_tool_calls or has_one_call_a_turn,
        # Only a grammar can keep the model from calling a function that it sees and may not call.
        is_strict=len(set(names)) < len(functions) or any(functions[name].strict for name in names),
    )
