"""What is known of the members that the readers of Responses leave."""

from typing import Final

from milena.ir.formats.openai_responses.answer import USAGE
from milena.ir.losses.remainders import ANSWER_BOOKKEEPING, Remainders

REQUEST_REMAINDERS: Final = Remainders(
    silent="type role status",
    containers="""summary content text reasoning prompt_cache_options stream_options filters user_location tools
        container input_audio""",
    codes={
        "bookkeeping": "id phase caller call_id execution name namespace include_obfuscation",
        "hosted-tool": "external_web_access network_policy",
        "media-detail": "revised_prompt size quality action",
        "metadata": "user author recipient",
        "output-constraint": "format input_image_mask",
        "provider-state": "previous_response_id conversation prompt file_ids",
        "reasoning-setting": "context mode generate_summary experimental",
        "setting": """include background truncation context_management max_tool_calls provider memory_limit model
            moderation output_format output_compression partial_images input_fidelity""",
        "tool-choice": "tool_choice add remove replace",
        "tool-shape": "defer_loading allowed_callers output_schema async server_description require_approval",
    },
    defaults={
        "format": ({"type": "text"}, {"type": "grammar"}),
        "include": (["reasoning.encrypted_content"],),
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
        "bookkeeping": f"{ANSWER_BOOKKEEPING} phase output_text format execution",
        "media-detail": "revised_prompt size quality action output_format",
        "metadata": "moderation content_filters",
    },
    defaults={"service_tier": ("default", "auto")},
)
