import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import agnostic as ag
from agnostic.tree import format_path, parse_path

KEYS = st.lists(st.integers() | st.text() | st.text('.[]"\\ 0a-\nU'), max_size=5).map(tuple)


@given(KEYS)
@example(("", "", 0, "0", -1, "\\U0000000a", "\n", "\ud800"))
def test_a_path_parses_back_to_its_keys(keys):
    path = format_path(keys)
    assert parse_path(path) == keys
    assert path.isprintable()


@given(st.text('.[]"\\ 01a-', max_size=8))
def test_only_one_spelling_of_a_path_is_accepted(text):
    try:
        keys = parse_path(text)
    except ag.DataError as error:
        assert repr(text) in str(error)
    else:
        assert format_path(keys) == text


@pytest.mark.parametrize(
    "text",
    ["a..b", ".a", "a.", "a[01]", "a[", '["a"]', "a b", '["\\Uffffffff"]', f"[{'9' * 5000}]"],
)
def test_a_malformed_path_is_refused(text):
    with pytest.raises(ag.DataError, match="is not a path"):
        parse_path(text)


def test_keys_that_look_alike_have_different_paths():
    tree = {"a": {"b": 2}, "a.b": 3, "a[0]": 4, 0: 5, "0": 6}
    assert ag.tree.to_paths(tree) == {"a.b": 2, '["a.b"]': 3, '["a[0]"]': 4, "[0]": 5, "0": 6}
