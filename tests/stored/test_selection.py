"""A run that an earlier release began may be given `repeats` when it is resumed."""

from collections import Counter
from itertools import takewhile

import pytest

from tests.stored.cases import Case, deliveries, tokens_in

NAMES = "v2_full/books", "v2_full/books_order_1", "v2_full/several_samples", "v2_full/data_sharding", "v1_readings/dpo"


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", list(map(Case, NAMES)), ids=NAMES, indirect=True)
def test_a_second_copy_adds_one_pass_to_what_was_left(case):
    def rest_of_epoch(*overrides, **changes):
        with case.resume(*overrides, **changes) as loaders:
            epoch = loaders[0].epoch
            own = takewhile(lambda each: each.epoch == epoch, deliveries(loaders))
            return sum((tokens_in(loaders, each) for each in own), Counter())

    assert rest_of_epoch("++data.repeats=2") == rest_of_epoch() + rest_of_epoch(state=None)
