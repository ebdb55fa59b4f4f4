"""Structured output."""

from milena.ir.jsonio import dump
from milena.ir.model import FunctionTool, Message, OutputFormat, Text
from milena.ir.passes import schemas
from milena.ir.passes.fitting import Fitting
from milena.ir.wire.writing import parts_of


def fit_output_format(fit: Fitting, output: OutputFormat) -> None:
    request, rules = fit.request, fit.rules
    fit.sweep(output)
    if not rules.output_with_tools and any(type(tool) is FunctionTool for tool in request.tools):
        fit.report.add("output-constraint", output.path, "This model takes no output format beside function tools.")
        request.output_format = None
    elif output.schema is not None and "schema" in rules.output_formats:
        _fit_schema(fit, output)
    elif "json" in rules.output_formats:
        if output.kind == "schema":
            fit.report.add("output-constraint", output.path, "The answer is JSON of any shape.", "approximated")
        request.output_format = OutputFormat("json")
        _ask_for_json(fit, output)
    else:
        fit.report.add("output-constraint", output.path)
        request.output_format = None


def _fit_schema(fit: Fitting, output: OutputFormat) -> None:
    schema, conditions = output.schema or {}, fit.rules.strict_schemas
    changed = schemas.to_json_schema(schema, dump(schema), output.openapi)
    output.openapi = False
    if schemas.is_beyond(schema, conditions):
        detail = "The target cannot enforce a map, a recursive schema or a root of this type."
        fit.report.add("output-constraint", output.path, detail)
        fit.request.output_format = None
        return
    if conditions == "openai":
        schemas.give_arrays_items(schema)
    if conditions == "claude":
        changed |= schemas.fit_for_claude(schema)
    if changed:
        fit.report.add("tool-schema", fit.report.place(output, "schema"), "The schema was fitted to the target.")
    if "OutputFormat.strict" in fit.target.lacks:
        if output.strict and "OutputFormat.strict" not in fit.source.lacks:
            fit.drop_field(output, "strict", "setting", "The target always enforces the schema.")
    elif output.strict and not schemas.can_enforce(schema, conditions):
        fit.drop_field(output, "strict", "tool-schema", "The schema guides the answer, but is not enforced.")
    for field in ("name", "description"):
        if getattr(output, field) and f"OutputFormat.{field}" in fit.target.lacks:
            fit.drop_field(output, field, "metadata")


def _ask_for_json(fit: Fitting, output: OutputFormat) -> None:
    """OpenAI refuses JSON mode unless the prompt says "JSON". Only its start counts here, so every turn is alike."""
    request, place = fit.request, fit.rules.json_word
    searched = request.messages[:1] + (request.system if place == "prompt" else [])
    if place != "no" and not any(type(part) is Text and "json" in part.text.lower() for part in parts_of(searched)):
        fit.report.add("turn-order", output.path, "An instruction to answer in JSON was added.", "synthesized")
        request.system.append(Message("developer", [Text("Answer in JSON.")]))
