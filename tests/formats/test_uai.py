import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrgame
from qrgame.formats import uai
from qrgame.formats.uai import evidence_note, read_uai
from qrgame.runtime.errors import InputError
from qrgame.samplers.exact import ExactSampler
from tests.support.truth import every_set, reference

ASYMMETRIC = "MARKOV\n2\n2 2\n1\n2 1 0\n\n4\n1 2 3 4\n"


def read(folder, text):
    path = folder / "model.uai"
    path.write_bytes(text.encode())
    return read_uai(path)


def weights(model):
    """Of every state, with the last variable changing fastest."""
    sets = every_set(model.size)
    return np.exp(model.utility(sets)) * model.constraints.allow(sets)


@pytest.mark.parametrize(
    "text",
    [
        ASYMMETRIC,
        "\ufeff" + ASYMMETRIC.replace("\n", "\r\n"),
        "# a model\n" + ASYMMETRIC.replace("\n", "# 7 8\n"),
        ASYMMETRIC.lower().replace("\n", "\t"),
        ASYMMETRIC.replace("1 2 3 4", "1.0 +2 .3E1\n4e+00"),
    ],
)
def test_an_asymmetric_table_on_a_reversed_scope(tmp_path, text):
    assert weights(read(tmp_path, text)) == pytest.approx([1, 3, 2, 4])


def test_a_bayesian_network(tmp_path):
    model = read(tmp_path, "BAYES 2 2 2 2  1 0  2 0 1  2 0.4 0.6  4 0.9 0.1 0 1")
    assert weights(model) == pytest.approx([0.36, 0.04, 0, 0.6])


@pytest.mark.parametrize("evidence", ["1 1 1", "1\n1 1 1\n", "1 1 1 # mud"])
def test_evidence_in_both_forms(tmp_path, evidence):
    (tmp_path / "model.uai.evid").write_text(evidence)
    model = read(tmp_path, "BAYES 2 2 2 2  1 0  2 0 1  2 0.7 0.3  4 0.8 0.2 0.1 0.9")
    found = qrgame.evaluate(model)
    assert found.log_partition == pytest.approx(math.log(0.14 + 0.27))
    assert found.visit_rates == pytest.approx([0.27 / 0.41, 1])
    assert "fixes 1 of" in evidence_note(tmp_path / "model.uai")


@pytest.mark.parametrize("evidence", ["", "0", "1\n0"])
def test_empty_evidence(tmp_path, evidence):
    (tmp_path / "model.uai.evid").write_text(evidence)
    assert not read(tmp_path, ASYMMETRIC).constraints
    assert evidence_note(tmp_path / "model.uai") is None


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ("1 2 0", "no variable 2"),
        ("1 0 2", "with a state 2"),
        ("2 0 0 0 1", "both states"),
        ("2\n1 0 0\n1 0 1", "nor one sample"),
    ],
)
def test_faulty_evidence(tmp_path, evidence, cause):
    (tmp_path / "model.uai.evid").write_text(evidence)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, ASYMMETRIC)


def test_a_variable_with_one_state_is_never_visited(tmp_path):
    text = "MARKOV 3  2 1 2  2  3 0 1 2  1 1  4 1 2 3 4  1 10"
    assert weights(read(tmp_path, text)) == pytest.approx([10, 20, 0, 0, 30, 40, 0, 0])
    (tmp_path / "model.evid").write_text("2 0 1 2 0")
    assert weights(read(tmp_path, text)) == pytest.approx([0, 0, 0, 0, 30, 0, 0, 0])


def test_entries_beyond_the_range_of_a_float(tmp_path):
    model = read(tmp_path, "MARKOV 1 2 1 1 0 2 1e-400 1e400")
    assert not model.constraints
    assert [model.offset, *model.linear] == pytest.approx(np.array([-400, 800]) * math.log(10))


@settings(deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(0, 8))
def test_each_state_weighs_the_product_of_its_entries(tmp_path_factory, seed, size, count):
    rng = np.random.default_rng(seed)
    scopes = [rng.permutation(size)[: rng.integers(3)] for _ in range(count)]
    tables = [rng.integers(0, 6, [2] * len(scope)) / 4 for scope in scopes]
    tables = [table if table.any() else table + 1 for table in tables]
    words = ["MARKOV", size, *[2] * size, count]
    words += [word for scope in scopes for word in (len(scope), *scope)]
    words += [word for table in tables for word in (table.size, *table.ravel())]
    model = read(tmp_path_factory.mktemp("uai"), " ".join(map(str, words)))
    expected = [
        math.prod(table[tuple(x[scope])] for scope, table in zip(scopes, tables, strict=True))
        for x in every_set(size).astype(int)
    ]
    assert weights(model) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (ASYMMETRIC, "", "cut short"),
        ("MARKOV", "MAR", "begins with MARKOV or BAYES"),
        ("2\n2 2", "0", "no variables"),
        ("\n2 2\n", "\n2 3\n", "line 3: variable 1 has cardinality 3"),
        ("\n1\n", "\n-1\n", "number of tables must be a whole number"),
        ("2 1 0", "3 1 0 1", "has 3 variables"),
        ("2 1 0", "2 2 0", "variable 2, but they run from 0 to 1"),
        ("2 1 0", "2 1 1", "variable 1 twice"),
        ("4\n1", "3\n1", "has 3 entries"),
        ("3 4", "3", "line 8: the file is cut short"),
        ("3 4", "3 4 5", "'5' follows the last table"),
        ("3 4", "3 -4", "negative entry -4"),
        ("3 4", "3 nan", "finite number, not 'nan'"),
        ("3 4", "3 4,5", "finite number, not '4,5'"),
        ("1 2 3 4", "0 0 0 0", "no state is possible"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, ASYMMETRIC.replace(old, new))


def test_too_many_zeros_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(uai, "MOST_CONSTRAINT_WEIGHTS", 3)
    with pytest.raises(InputError, match="2 entries are zero"):
        read(tmp_path, ASYMMETRIC.replace("2 3", "0 0"))


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        read_uai(tmp_path / "absent.uai")
    (tmp_path / "packed.uai").write_bytes(b"\x1f\x8b\x08\x81")
    with pytest.raises(InputError, match="UTF-8"):
        read_uai(tmp_path / "packed.uai")


def assert_printed(value, word):
    """Published answers have six significant digits, less any zeros at the end."""
    last_digit = 10 ** (math.floor(math.log10(abs(float(word)))) - 5)
    assert abs(value - float(word)) <= last_digit / 2


@pytest.mark.parametrize("name", ["Grids_12", "Segmentation_11", "DBN_11"])
def test_the_published_answers(name):
    model = read_uai(reference(f"real/uai/{name}.uai"))
    found = ExactSampler().estimate(model, 1, np.random.default_rng(0))
    published = reference(f"real/uai/{name}.uai.PR").read_text().split()[1]
    assert_printed(found.log_partition / math.log(10), published)
    marginals = reference(f"real/uai/{name}.uai.MAR").read_text().split()[4::3]
    for rate, published in zip(found.visit_rates, marginals, strict=True):
        assert_printed(rate, published)


def test_a_bayes_table_must_be_conditional_on_all_but_its_last_variable(tmp_path):
    path = tmp_path / "net.uai"
    model = "BAYES 2 2 2 2 1 0 2 0 1 2 0.33 0.66 4 {}"
    path.write_text(model.format("0.8 0.2 0.3 0.7"))
    assert read_uai(path).size == 2
    path.write_text(model.format("0.8 0.3 0.2 0.7"))
    with pytest.raises(InputError, match="table 1 of this BAYES model does not sum to 1"):
        read_uai(path)
