"""What the gateway's parts raise to refuse a request."""

from milena.ir import ErrorClass
from milena.topics.store import NoStore, NotStored, StoreError, StoreFull, Unsupported


class GatewayError(Exception):
    """The gateway itself answers with an error. `members` are added to its error object, such as OpenAI's `param`."""

    def __init__(self, message: str, error_class: ErrorClass, status: int | None = None, **members: str) -> None:
        super().__init__(message)
        self.error_class, self.status, self.members = error_class, status, members


class UnknownModel(GatewayError):
    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorClass.NOT_FOUND)


def error_members(error: GatewayError, format_name: str) -> dict[str, str | None]:
    """OpenAI's error for a 404 has the code `model_not_found`, which is false of anything else that is missing."""
    is_of_no_model = error.error_class is ErrorClass.NOT_FOUND and not isinstance(error, UnknownModel)
    no_code = {"code": None} if is_of_no_model and format_name.startswith("openai") else {}
    return {**no_code, **error.members}


def as_refusal(error: GatewayError | NotStored | StoreError) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, NotStored):
        return GatewayError("Nothing is stored under that id.", ErrorClass.NOT_FOUND)
    if isinstance(error, NoStore):
        return GatewayError(str(error), ErrorClass.NOT_FOUND)
    if isinstance(error, Unsupported):
        return GatewayError(str(error), ErrorClass.INVALID_REQUEST)
    if isinstance(error, StoreFull):
        return GatewayError(str(error), ErrorClass.SERVER, 507)
    return GatewayError(str(error), ErrorClass.OVERLOADED, 503)
