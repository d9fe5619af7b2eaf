import pytest

from gluetune.analysis.audit.classes import likely_typos


@pytest.mark.parametrize(
    "slip", ["card_lst", "card_losst", "card_lsot", "cart_lost", "Card lost", "cardlost"]
)
def test_a_rare_name_one_slip_from_a_common_one_is_a_typo(slip):
    assert likely_typos({"card_lost": 40, slip: 2, "refund": 40}) == {slip: "card_lost"}


@pytest.mark.parametrize(
    "counts",
    [
        {"hire": 40, "fire": 30},
        {"level1": 40, "level2": 2},
        {"type_a": 40, "type_b": 2},
        {"C": 40, "C#": 2, "C++": 2},
        {"1": 40, "-1": 2},
        {"male": 40, "female": 2},
        {"billing": 40, "biling": 0},
    ],
)
def test_distinct_classes_are_left_alone(counts):
    assert likely_typos(counts) == {}
