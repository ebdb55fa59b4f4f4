"""The IR: plain typed data that no provider's shape dictates."""

from milena.ir.model.answer import ApiError, Choice, ErrorClass, Finish, FinishReason, Response, Usage
from milena.ir.model.content import (
    Citation,
    Media,
    MediaKind,
    Message,
    Part,
    Reasoning,
    Refusal,
    Role,
    Signature,
    Text,
    ToolCall,
    ToolList,
    ToolResult,
)
from milena.ir.model.node import Block, Cache, Document, Json, Node, Raw
from milena.ir.model.request import OutputFormat, Request, Settings
from milena.ir.model.tools import CustomTool, FunctionTool, Namespace, Tool, ToolChoice, WebSearch

__all__ = [
    "ApiError",
    "Block",
    "Cache",
    "Choice",
    "Citation",
    "CustomTool",
    "Document",
    "ErrorClass",
    "Finish",
    "FinishReason",
    "FunctionTool",
    "Json",
    "Media",
    "MediaKind",
    "Message",
    "Namespace",
    "Node",
    "OutputFormat",
    "Part",
    "Raw",
    "Reasoning",
    "Refusal",
    "Request",
    "Response",
    "Role",
    "Settings",
    "Signature",
    "Text",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "ToolList",
    "ToolResult",
    "Usage",
    "WebSearch",
]
