"""What a pass over all the records came to: checked, and said."""

from collections.abc import Mapping, Sequence

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.record_warnings import unrendered_warning
from hyper_parallel.data.transform import SkipLimit

# Finding a line's number can take a pass over its file, so few are named.
NAMED_ERRORS = 5


def check_totals(totals: Mapping[str, int], errors: Sequence[str], budget: SkipLimit) -> None:
    example = next(iter(errors), "")
    budget.check(totals["skipped"], example)
    if not totals["records"]:
        raise DataError("The data holds no records. Check data.path.")
    if not totals["targets"]:
        cause = f"The first bad one is {example}" if example else "Check data.text_key, data.keys and data.train_on."
        raise DataError(
            f"None of the {totals['records']:,} records has a token to train on: {totals['dropped']:,} were "
            f"dropped as empty or without a target, and {totals['skipped']:,} skipped as bad. {cause}"
        )


def report_totals(totals: Mapping[str, int], errors: Sequence[str], unrendered: Mapping[str, int]) -> None:
    logger.info(
        "{records:,} records: {tokens:,} tokens, {targets:,} targets; "
        "{dropped:,} dropped as empty or without a target.".format(**totals)
    )
    if unrendered:
        logger.warning("%s", unrendered_warning(unrendered))
    if totals["skipped"]:
        logger.warning("Skipped %d bad records, such as:\n  %s", totals["skipped"], "\n  ".join(errors))
