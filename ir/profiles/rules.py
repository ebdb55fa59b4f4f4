"""What a provider or model accepts. A format gives its safest values, and profiles lay theirs over them."""

from typing import Literal

from msgspec import Struct

from milena.ir.model import HostedKind, MediaKind

COMMON_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Rules(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    late_system: Literal["keep", "after-user", "user"] = "user"
    """A system message in mid-conversation: kept, kept only between a user's and an assistant's turn, or user text."""
    system_role: bool = True
    """Without one, the opening system text is the user's too."""
    one_system: bool = False
    """Only the first message can be a system message, so those that open a conversation are joined."""
    developer_role: bool = False
    """The `developer` role exists."""
    merge_turns: bool = False
    """Neighbouring turns of the user become one."""
    opens_with_user: bool = False
    """The first turn must be the user's."""
    last_turn: Literal["any", "prefill", "user"] = "any"
    """A last turn of the assistant is history, is continued, or is refused."""
    results_alone: bool = False
    """Only the assistant may speak after tool results."""
    text_before_calls: bool = False
    """An assistant's turn can hold no text after a call."""
    phases: bool = False
    """The assistant's earlier texts should say whether they were commentary or a final answer."""
    search_results: bool = False
    """Search results have a block of their own. Otherwise they are text."""
    blank_text: bool = True
    """Text of white space alone is accepted."""

    inline_media: tuple[str, ...] = COMMON_IMAGES
    """Media types taken as base64; `image/*` covers a family."""
    refuses_media: tuple[MediaKind, ...] = ()
    """Kinds of media that the model does not take, whatever its server does."""
    linked_media: tuple[MediaKind, ...] = ()
    """Kinds of media taken by URL."""
    link_schemes: tuple[str, ...] = ("https",)
    """The schemes of those URLs."""
    result_media: tuple[MediaKind, ...] = ()
    """Kinds of media that a tool result can hold. Others move to the next user turn."""
    failed_result_media: bool = True
    """A failed result can hold them too."""
    error_flag: bool = True
    """A result can be marked as failed, if the format has such a mark. Otherwise its text says so."""
    assistant_media: bool = False
    """The assistant's turns can hold media."""
    document_context: bool = False
    """A document has a member for its context. Otherwise that is text before it."""
    document_citations: bool = False
    """A document can be cited, and be given as passages."""

    tool_name: str = r"[A-Za-z0-9_-]{1,64}"
    """The pattern of a legal tool name."""
    argument_name: str = ""
    """The pattern of a legal name for a tool's argument. Empty for any."""
    max_tools: int | None = None
    """How many function tools are taken."""
    call_id: str = r"[A-Za-z0-9_-]{1,64}"
    """The pattern of a legal call id."""
    call_ids: bool = True
    """Calls and results carry ids. Only Gemini can do without."""
    custom_tools: bool = False
    """Tools with free-text input exist."""
    tool_choices: tuple[Literal["none", "required", "named", "subset"], ...] = ("none", "required", "named")
    """The tool choices besides `auto`."""
    tools_for_history: bool = False
    """Calls in the history need a tool list."""
    web_search: Literal["none", "alone", "yes"] = "none"
    """Hosted web search: absent, only without function tools, or freely."""
    hosted_tools: tuple[HostedKind, ...] = ()
    """The other tools that the provider runs. With `web_search = "alone"`, they too go only without functions."""
    mcp_servers: bool = False
    """The provider calls remote MCP servers."""
    hosted_tools_flag: bool = False
    """Gemini: hosted tools beside functions need `includeServerSideToolInvocations`."""
    strict_schemas: Literal["none", "openai", "claude"] = "none"
    """Whose conditions a schema must meet to be enforced."""
    references: Literal["any", "defs"] = "any"
    """Where a schema's `$ref` may point: anywhere, or only to an entry of the root's `$defs`."""
    output_formats: tuple[Literal["json", "schema"], ...] = ("json", "schema")
    """The kinds of structured output."""
    json_word: Literal["no", "prompt", "messages"] = "no"
    """Where JSON mode needs the word "JSON": nowhere, anywhere in the prompt, or outside the system text."""
    output_with_tools: bool = True
    """Structured output can go with function tools."""

    reasoning: Literal["none", "effort", "budget", "adaptive"] = "none"
    """How reasoning is asked for."""
    efforts: tuple[str, ...] = ("low", "medium", "high")
    """The efforts that exist. With `none` among them, reasoning can be switched off."""
    refuses_efforts: tuple[str, ...] = ()
    """Efforts that the model has, and that this API does not take."""
    reasons_by_default: bool = False
    """The model reasons when it is not told whether to."""
    reasoning_off: Literal["", "disabled", "between_tools"] = ""
    """The thinking type that switches reasoning off, where the format's usual way does not."""
    tools_when_reasoning: Literal["any", "unforced", "none"] = "any"
    """The tools that the model takes while it reasons: any, any that are not forced, or none."""
    min_budget: int = 1024
    """The least reasoning budget."""
    max_budget: int | None = None
    """The largest reasoning budget."""
    manual_thinking: bool = False
    """Claude's conditions on a budget: under the output limit, no forced tool, signed thinking in a tool loop."""
    refuses_when_reasoning: tuple[str, ...] = ()
    """Settings that are refused while reasoning is on."""
    signatures: tuple[str, ...] = ()
    """The issuers whose signatures this provider verifies."""
    placeholder_signature: str = ""
    """What stands in where the first call of a step has no signature."""
    signature_on_call: bool = True
    """That call must be signed itself. Otherwise a signed thought before it will do."""
    reasoning_member: str = ""
    """Chat: the member in which earlier reasoning goes back. Empty for none."""

    refuses: tuple[str, ...] = ()
    """Settings that the format has and this model refuses, by their names in the IR."""
    stores_by_default: bool = False
    """A call is kept unless it says `store: false`. So `store` is sent, even if `refuses` lists it."""
    memory_cache: bool = False
    """Cached prompts are only ever kept in memory, so a request need not say so."""
    lacks_limits: tuple[str, ...] = ()
    """Members that limit retention, place or safety on other servers of this format, and not on this one.

    `store` is among them only if the server may keep a call, and cannot be told not to.
    """
    max_temperature: float = 2
    """The highest temperature."""
    temperature_with_top_p: bool = True
    """Both can be set at once."""
    default_max_tokens: int | None = None
    """The output limit to send when the caller gave none."""
    min_max_tokens: int = 1
    """The least output limit."""
    max_max_tokens: int | None = None
    """The largest output limit."""
    max_stop_sequences: int | None = None
    """How many stop sequences are taken."""
    service_tiers: tuple[str, ...] = ()
    """The service tiers besides the default."""
    max_tokens_member: str = ""
    """Chat: the member that holds the output limit. Empty for `max_tokens`, or the one that a Chat caller used."""
    effort_member: str = ""
    """Bedrock: the dotted path of the member that holds the effort. Empty for Converse's own."""
    anthropic_version: str = ""
    """Messages: set where a cloud takes this member in place of the model."""

    cache: Literal["none", "markers", "breakpoints"] = "none"
    """Prompt-cache markers: absent, Anthropic's kind with a lifetime, or OpenAI's without."""
    cache_ttls: tuple[str, ...] = ("5m", "1h")
    """The lifetimes of a marker."""
    auto_cache: bool = False
    """One marker on the request caches the whole prompt."""
