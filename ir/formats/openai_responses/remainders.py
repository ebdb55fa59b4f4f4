"""What is known of the members that the readers of Responses leave."""

from typing import Final

from milena.ir.formats.openai_responses.answer import USAGE
from milena.ir.losses.remainders import Remainders
from milena.ir.wire.openai.usage import USAGE_DETAILS

REQUEST_REMAINDERS: Final = Remainders(
    silent="type role status",
    containers="summary content text reasoning prompt_cache_options stream_options filters user_location tools",
    codes={
        "guardrail": "moderation",
        "hosted-tool": "external_web_access",
        "logprobs": "logprobs top_logprobs",
        "metadata": "id phase caller user call_id execution name",
        "output-constraint": "format",
        "provider-state": "previous_response_id conversation prompt",
        "reasoning-setting": "context mode generate_summary",
        "setting": "include background truncation context_management max_tool_calls provider include_obfuscation",
        "tool-choice": "tool_choice",
        "tool-shape": "defer_loading allowed_callers output_schema async",
    },
    defaults={
        "format": ({"type": "text"}, {"type": "grammar"}),
        "truncation": ("disabled",),
        "external_web_access": (True,),
    },
)

# An answer repeats its request's settings.
_ECHOES: Final = """background conversation frequency_penalty instructions max_output_tokens max_tool_calls metadata
    parallel_tool_calls presence_penalty previous_response_id prompt prompt_cache_key prompt_cache_options
    prompt_cache_retention reasoning safety_identifier store temperature text tool_choice tools top_logprobs top_p
    truncation user"""

ANSWER_REMAINDERS: Final = Remainders(
    silent=f"""type role status object completed_at total_tokens sequence_number obfuscation item_id output_index
        content_index summary_index annotation_index {_ECHOES}""",
    containers=f"summary content incomplete_details {USAGE.containers}",
    codes={
        "logprobs": "logprobs",
        "metadata": "id phase caller billing service_tier moderation content_filters output_text",
        "usage-detail": f"{USAGE_DETAILS} tool_usage",
    },
    defaults={"service_tier": ("default", "auto")},
)
