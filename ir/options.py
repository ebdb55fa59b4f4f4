"""The options of a translation as plain data, for a configuration file, a command line or another process."""

from typing import Any

import msgspec


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each field is the `Translator` argument of the same name. None means that it is not set."""

    model: str | dict[str, str] | None = None
    profile: str | None = None
    allow_loss: str | tuple[str, ...] | None = None
    deny_loss: str | tuple[str, ...] | None = None
    strip: bool | None = None
    auto_cache: bool | None = None
    fast_path: bool | None = None

    def arguments(self) -> dict[str, Any]:
        """The options that are set, as keyword arguments for a `Translator`."""
        values = {name: getattr(self, name) for name in Options.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}
