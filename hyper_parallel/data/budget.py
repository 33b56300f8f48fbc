"""The limit on bad records: `data.on_error` and `data.max_skipped`."""

from typing import NamedTuple

from hyper_parallel.data.errors import RecordError, check_choice, check_integer

# By the work that met the record: what is said when none may be bad, and when too many are.
_MESSAGES = {
    "reading": (
        "{cause}. Mend the record, or set data.on_error=skip.",
        "{cause}. That is more bad records than data.max_skipped={limit} allows.",
    ),
    "preparing": (
        "{cause}. To pass over bad records, set data.on_error=skip.",
        "More than data.max_skipped={limit} records are bad, such as {cause}. Mend them, or raise that limit.",
    ),
    "measuring": (
        "{cause}. data.on_error=skip passes over such records.",
        "{cause}. That is more than data.max_skipped={limit}.",
    ),
}


def skip_limit(on_error: str, max_skipped: int) -> int:
    """How many bad records may be passed over."""
    check_choice("data.on_error", on_error, ("raise", "skip"))
    check_integer("data.max_skipped", max_skipped, least=0)
    return max_skipped if on_error == "skip" else 0


class Budget(NamedTuple):
    """`limit` bad records may be passed over. The caller keeps the count, since it belongs to a state or a manifest."""

    limit: int
    work: str = "reading"

    def allows(self, count: int) -> bool:
        return count <= self.limit

    def refusal(self, cause: str) -> RecordError:
        """For the record that goes over the limit; `cause` names it."""
        return RecordError(_MESSAGES[self.work][self.limit > 0].format(cause=cause.rstrip("."), limit=self.limit))

    def check(self, count: int, cause: str) -> None:
        if not self.allows(count):
            raise self.refusal(cause) from None
