import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.jenkins.labels import Atom, parse, quote
from mlfleet.sandbox.jenkins.expressions import Label

NAMES = ["a", "b", "gpu-large", "x-", "with space", 'say "hi"', "a&b", "back\\slash", "é->"]
#: How tightly each operator binds, and what it means.
OPERATORS = {
    "<->": (1, lambda a, b: a == b),
    "->": (2, lambda a, b: not a or b),
    "||": (3, lambda a, b: a or b),
    "&&": (4, lambda a, b: a and b),
}
trees = st.recursive(
    st.sampled_from(NAMES),
    lambda inner: st.tuples(st.just("!"), inner) | st.tuples(st.sampled_from(list(OPERATORS)), inner, inner),
    max_leaves=8,
)
label_sets = st.frozensets(st.sampled_from(NAMES))


def truth(tree, labels):
    if isinstance(tree, str):
        return tree in labels
    values = [truth(operand, labels) for operand in tree[1:]]
    return not values[0] if tree[0] == "!" else OPERATORS[tree[0]][1](*values)


def written(tree, gap, at_least=0):
    """Write a tree with no more parentheses than precedence needs."""
    if isinstance(tree, str):
        return quote(tree)
    if tree[0] == "!":
        binds, text = 5, "!" + gap + written(tree[1], gap, 6)
    else:
        binds = OPERATORS[tree[0]][0]
        left = written(tree[1], gap, binds + (tree[0] == "->"))
        text = gap.join([left, tree[0], written(tree[2], gap, binds + 1)])
    return text if binds >= at_least else f"({text})"


@given(trees, label_sets, st.sampled_from(["", " ", "\t "]))
def test_an_expression_means_what_its_tree_means(tree, labels, gap):
    assert parse(written(tree, gap)).matches(labels) == truth(tree, labels)


@given(trees.filter(lambda tree: not isinstance(tree, str)), label_sets)
def test_the_form_that_the_queue_prints_means_the_same(tree, labels):
    assert parse(Label(written(tree, " ")).normal_form).matches(labels) == truth(tree, labels)


@given(st.lists(st.sampled_from(["a", "b", " ", "!", "(", ")", "&&", "||", "->", "<->", "&", '"', "-"]), max_size=8))
def test_any_text_is_read_as_the_stand_in_reads_it(pieces):
    text = "".join(pieces)
    for labels in (set(), {"a"}, {"b"}, {"a", "b"}, {text}):
        assert parse(text).matches(labels) == Label(text).matches(labels)


@given(st.text(min_size=1))
def test_any_label_survives_quoting(name):
    assert parse(quote(name)) == Atom(name)


@pytest.mark.parametrize("text", ["!!a", "a->b->c", "a b", "a&b", "(a", "a)", "a&&", "", "(" * 400 + "a" + ")" * 400])
def test_what_does_not_parse_is_one_label(text):
    assert parse(text) == Atom(text)


def test_case_matters_and_long_chains_are_read():
    assert not parse("GPU").matches({"gpu"})
    assert parse("||".join(f"n{number}" for number in range(5000))).matches({"n4999"})
