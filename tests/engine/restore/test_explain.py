import pytest

import iterstate as its
from tests.support import restored, state_after

NINE = its.range(9)


def refusal(saved, present, **options):
    with pytest.raises(its.MismatchError) as caught:
        restored(present, state_after(saved, 3), **options)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("present", "names"),
    [
        (NINE.map(abs), ["stages"]),
        (its.range(10).filter(bool), ["data", "stages"]),
        (its.mix({"old": NINE, "new": its.range(4)}), ["mix", "stages"]),
    ],
)
def test_a_refusal_names_all_the_allowances_that_it_needs(present, names):
    written = ", ".join(f'"{name}"' for name in names)
    for allow in ((), names[1:]):
        assert refusal(NINE, present, allow=allow).endswith(f"allow={{{written}}}.")
    with pytest.warns(UserWarning, match="restored although"):
        restored(present, state_after(NINE, 3), allow=names)


def test_a_refusal_names_no_allowance_that_would_not_be_enough():
    for saved, present in [
        (its.zip(NINE, NINE), its.zip(NINE.filter(bool), NINE)),
        (its.zip(NINE, NINE.skip(1)), its.zip(NINE.map(abs), NINE.skip(2))),
    ]:
        message = refusal(saved, present)
        assert "was added" in message
        assert "allow=" not in message
