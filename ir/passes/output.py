"""Structured output."""

from milena.ir.model import FunctionTool, OutputFormat
from milena.ir.passes import schemas
from milena.ir.passes.fitting import Fitting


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
    else:
        fit.report.add("output-constraint", output.path)
        request.output_format = None


def _fit_schema(fit: Fitting, output: OutputFormat) -> None:
    schema, conditions = output.schema or {}, fit.rules.strict_schemas
    changed = schemas.to_json_schema(schema, output.openapi)
    output.openapi = False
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
