"""Query strings and form bodies."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from authsrv.protocol.errors import malformed

MAX_FIELDS = 300


@dataclass(frozen=True)
class Params:
    values: dict[str, list[str]]

    @classmethod
    def parse(cls, raw: bytes, max_fields: int = MAX_FIELDS) -> "Params":
        try:
            # RFC 6749 §3.1: a parameter with no value counts as absent, which is parse_qsl's default.
            pairs = parse_qsl(raw.decode(), errors="strict", max_num_fields=max_fields)
        except UnicodeDecodeError:
            raise malformed("The parameters are not UTF-8.") from None
        except ValueError:
            raise malformed(f"The request has more than {max_fields:,} parameters.") from None
        values: dict[str, list[str]] = {}
        for name, value in pairs:
            if "\0" in value:
                raise malformed(f"The parameter {name[:40]} holds a NUL character.")
            values.setdefault(name, []).append(value)
        return cls(values)

    def get(self, name: str) -> str | None:
        """Return the parameter's value, or None. Refuse if it was sent more than once.

        Repeats are refused here and not in `parse`, so that unknown parameters are ignored even when repeated.
        """
        values = self.all(name)
        if len(values) > 1:
            raise malformed(f"The parameter {name} was sent more than once.")
        return values[0] if values else None

    def require(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise malformed(f"The parameter {name} is missing.")
        return value

    def all(self, name: str) -> list[str]:
        return self.values.get(name, [])

    def encode(self) -> str:
        return urlencode(self.values, doseq=True)
