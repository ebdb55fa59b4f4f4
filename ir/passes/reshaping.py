"""Parts that only some formats have a block for, and that say the same as text."""

from milena.ir.model import Compaction, CustomTool, FunctionTool, Namespace, SearchResult, Text, ToolChange, ToolList
from milena.ir.passes.fitting import Fitting
from milena.ir.passes.names import legal_name


def as_text(fit: Fitting, part: SearchResult | Compaction | ToolChange) -> Text:
    if isinstance(part, ToolChange):
        # The tool stays declared, since a change to the tools would invalidate the whole cached prompt.
        fit.report.add("tool-shape", part.path, "The model is told of the change in words.")
        name = legal_name(fit, None, part.name)
        if part.available:
            fit.loaded_tools.add(name)
            text = f"The tool {name} is now available."
        else:
            text = f"The tool {name} is no longer available. Do not call it."
    elif isinstance(part, Compaction):
        fit.report.add("content-reshaped", part.path, "The summary of the earlier conversation arrives as text.")
        text = f"A summary of the conversation so far:\n\n{part.text}"
    else:
        fit.report.add("content-reshaped", part.path, "The search result arrives as text, and cannot be cited.")
        passages = [passage.text for passage in part.parts if type(passage) is Text]
        text = "\n".join([f"Search result: {part.title}", f"Source: {part.source}", *passages])
    return Text(text, path=part.path, cache=part.cache)


def names_of_tools(fit: Fitting, found: ToolList) -> str:
    """The result of a tool search. The tools themselves join the request's own."""
    names = []
    for tool in found.tools:
        namespace = tool.name if isinstance(tool, Namespace) else None
        for member in tool.tools if isinstance(tool, Namespace) else [tool]:
            if isinstance(member, FunctionTool | CustomTool):
                names.append(legal_name(fit, None, member.name, namespace))
    return f"These tools are now available: {', '.join(names)}." if names else "No tools were found."
