import pytest

from gluetune.errors import UsageError
from gluetune.tasks.task import Example, Span
from gluetune.tasks.templates import BLANK, Piece, check, literal, render, render_text


def example(text, **particulars):
    return Example("0", {"text": text}, **particulars)


def test_pieces_tell_fields_from_wording_and_the_blank():
    assert render("{text} It was[MASK].", example(" Fine. ")) == [
        Piece("Fine.", "text"),
        Piece(" It was"),
        BLANK,
        Piece("."),
    ]


@pytest.mark.parametrize("text", ["[MASK]", "{text}", "{"])
def test_a_fields_text_is_not_notation(text):
    assert render("{text}", example(text)) == [Piece(text, "text")]


def test_literal_braces():
    assert render_text(literal("a {set}"), example("")) == "a {set}"


def test_choices():
    rendered = render_text("{choice} of {choices}", example("", choices=("tea", "milk")), "milk")
    assert rendered == "milk of tea, milk"


@pytest.mark.parametrize(
    ("filters", "text", "expected"),
    [
        ("chop", "Who came? ", "Who came"),
        ("chop", "", ""),
        ("no_stop", "It fell.", "It fell"),
        ("no_stop", "It fell!", "It fell!"),
        ("lower", "HER", "her"),
        ("lower_first", " The UN met.", "the UN met."),
        ("lower_first_word", "TV is on.", "tv is on."),
        ("lower_first_word", "I left.", "I left."),
        ("question", "is the UN old", "Is the UN old?"),
        ("question", "is it??", "Is it?"),
        ("connective", "cause", "because"),
        ("connective", "effect", "so"),
        ("no_tags", "<b>One: </b>A.<br>B.<br>", "One: A. B."),
        ("bullets", "A.\n@highlight\nB", "A.\n- B"),
        ("sentences", "A.\n@highlight\nB\n@highlight\nC", "A. B. C"),
        ("filled", "@placeholder won.", "Mo won."),
        ("filled|lower|chop", "@placeholder won.", "mo won"),
    ],
)
def test_filters(filters, text, expected):
    assert render_text(f"{{text|{filters}}}", example(text), "Mo") == expected


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([("text", 2, 5)], "* his * dog"),
        ([("text", 6, 9), ("text", 2, 5)], "# his # * dog *"),
        ([("other", 0, 1), ("text", 6, 9)], "his * dog *"),
    ],
)
def test_marks_count_characters_of_the_unstripped_field(spans, expected):
    marked = example("  his dog", spans=tuple(Span(*span) for span in spans))
    assert render_text("{text|marked}", marked) == expected


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{txet}", "Did you mean text"),
        ("{text|lowr}", "Did you mean lower"),
        ("{text", "malformed"),
        ("{text:lower}", "has a : or !"),
    ],
)
def test_a_bad_template_is_refused(template, said):
    with pytest.raises(UsageError, match=said):
        check(template, ("text",))
