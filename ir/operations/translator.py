"""The part of a `Translator` for the bodies that hold no conversation: embeddings, and the answer to a count.

They go the same way as a chat's: read into the IR, swept for remainders unless they return to their own format, and
written. Two formats that share an endpoint, as OpenAI's do for embeddings, count as one.
"""

from collections.abc import Callable
from typing import TypeAlias

from milena.ir.context import Context
from milena.ir.format import Format
from milena.ir.formats import get_format
from milena.ir.jsonio import dump_body
from milena.ir.losses.policy import LossPolicy
from milena.ir.losses.remainders import drop_limits, strip
from milena.ir.losses.report import Report, fold_repeats
from milena.ir.model import Document, Json, Operation
from milena.ir.operations import embeddings
from milena.ir.results import Result
from milena.ir.wire.reading import spell

ChooseModel: TypeAlias = Callable[[str | None], tuple[str | None, tuple[str, ...]]]
"""From the model that was asked for to the one that the user's map gives, and the limits that its server lacks."""


class OperationTranslator:
    def __init__(self, source: Format, target: Format, policy: LossPolicy, strips: bool) -> None:
        self._source, self._target, self._policy, self._strips = source, target, policy, strips

    def embedding_request(
        self, data: bytes, body: Json, model: str | None, choose: ChooseModel, report: Report
    ) -> Result:
        endpoint = self._target.endpoint_for_embeddings()
        request = self._source.endpoint_for_embeddings().read_request(body)
        asked = request.model or model
        if model and request.model is None:
            spell(request, "model_in_url", model)
        new_model, lacks_limits = choose(asked)
        request.model = new_model or asked
        context = Context(self._source.name, asked, provider_model=request.model, operation="embeddings")
        context.embedding = embeddings.wish_of(request)

        own = self._settle_remainders(request, "embeddings", report)
        if own:
            drop_limits(lacks_limits, request, report)
        elif not self._target.neutral:
            embeddings.check_inputs(request, endpoint)
            if request.model is None and (self._target.needs_model or len(request.inputs) > 1):
                report.add("model-missing", "request.model", kind="synthesized")
        if not own or self._source.neutral or request.model != asked or report.losses:
            data = dump_body(endpoint.write_request(request, own, report), len(data))
        self._policy.check_request(report.losses)
        return Result(data, fold_repeats(report.losses), context, request.model)

    def embedding_answer(self, data: bytes, body: Json, context: Context | None, model: str | None) -> Result:
        """It names the model that made the vectors, whatever its caller called that model."""
        endpoint, report = self._target.endpoint_for_embeddings(), Report()
        response = self._source.endpoint_for_embeddings().read_answer(body)
        wish = context.embedding if context else None
        embeddings.check_vectors(response, wish, report)

        own = self._settle_remainders(response, "embeddings", report)
        if not (own or self._target.neutral):
            is_for_caller = context is not None and context.format == self._target.name
            response.model = response.model or model
            response.is_single = wish.is_single if wish and is_for_caller else len(response.embeddings) == 1
            response.encoding = None
            if endpoint.unit_vectors:
                embeddings.scale_to_unit_length(response, report)
        was_recoded = wish is not None and not self._target.neutral and embeddings.encode_as_asked(response, wish)
        if not own or self._source.neutral or was_recoded:
            data = dump_body(endpoint.write_answer(response, own, report), len(data))
        self._policy.check_answer(report.losses)
        return Result(data, fold_repeats(report.losses), None, response.model or model, usage=response.usage)

    def count_answer(self, data: bytes, body: Json, model: str | None) -> Result:
        """It has no usage, since nothing was billed."""
        endpoint, report = self._target.endpoint_for_counts(), Report()
        count = self._source.endpoint_for_counts().read_answer(body)
        own = self._settle_remainders(count, "count_tokens", report)
        if not own or self._source.neutral:
            data = dump_body(endpoint.write_answer(count, own), len(data))
        self._policy.check_answer(report.losses)
        return Result(data, fold_repeats(report.losses), None, model)

    def _settle_remainders(self, document: Document, operation: Operation, report: Report) -> bool:
        """Report them, unless the target keeps them. True if the document returns to its own format."""
        if not self._source.neutral:
            document.format = self._source.name
        origin = get_format(document.format or self._source.name).endpoint(operation)
        report.respelled = document.respelled
        keeps_all = not (self._strips or document.stripped)
        if keeps_all and self._target.neutral:
            return False
        if keeps_all and origin is self._target.endpoint(operation):
            return True
        strip(document, origin.remainders, report)
        return False
