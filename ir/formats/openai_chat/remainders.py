"""What is known of the members that Chat's readers leave."""

from typing import Final

from milena.ir.formats.openai_chat.answer import USAGE
from milena.ir.losses.remainders import ANSWER_BOOKKEEPING, Remainders

_IN_MESSAGES: Final = "function custom file image_url video_url input_audio url_citation extra_content google thinking"

REQUEST_REMAINDERS: Final = Remainders(
    silent="type index role",
    containers=f"""{_IN_MESSAGES} format grammar json_schema reasoning stream_options prompt_cache_options
        user_location approximate allowed_tools tools""",
    codes={
        "bookkeeping": "id name closed thought parsed parsed_arguments provider_specific_fields include_obfuscation",
        "citation": "annotations",
        "guardrail": "guardrails",
        "hosted-tool": "search_settings search_parameters plugins",
        "media": "audio images",
        "metadata": "user safety_identifier",
        "output-constraint": """response_format modalities logit_bias guided_json guided_regex guided_choice
            guided_grammar structured_outputs prefix""",
        "reasoning-setting": "clear_thinking reasoning_format exclude enabled effort include_reasoning",
        "setting": """max_tokens prediction provider models transforms preset route min_p repetition_penalty
            chat_template_kwargs eager_input_streaming cache_prompt""",
        "signature": "thought_signature reasoning_signature",
        "tool-choice": "tool_choice function_call",
        "training-weight": "weight",
    },
    defaults={"response_format": ({"type": "text"},), "modalities": (["text"],), "weight": (1,)},
)

ANSWER_REMAINDERS: Final = Remainders(
    silent="""type index role object created obfuscation total_tokens prompt_cache_hit_tokens
        prompt_cache_miss_tokens""",
    containers=f"{_IN_MESSAGES} message delta tool_calls function_call usage_breakdown {USAGE.containers}",
    codes={
        "citation": "annotations citations search_results",
        "bookkeeping": f"{ANSWER_BOOKKEEPING} format seed metadata channel closed thought name",
        "finish-detail": "stop_reason matched_stop",
        "logprobs": "logprobs prompt_logprobs token_ids prompt_token_ids",
        "media": "audio images",
        "metadata": "moderation prompt_filter_results content_filter_results venice_parameters",
        "provider-content": "executed_tools",
        "signature": "thought_signature",
        "usage-detail": "usage models",
    },
    defaults={"service_tier": ("default", "auto")},
)
