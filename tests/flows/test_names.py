"""Which suite gets which deployments."""

import pytest
from suite_kit import quick, write_suite

from instep.errors import InputError
from instep.server.names import Names, allot
from instep.suite.load import load_suite


@pytest.fixture
def suites(tmp_path):
    names = {"a": "a", "b": "b", "twin": "b"}
    return {key: load_suite(write_suite(tmp_path / key, quick("x", 1), top=f"name: {names[key]}")) for key in names}


@pytest.mark.parametrize(
    ("given", "taken", "is_alone", "suffixes"),
    [
        ("a b a", {}, True, {"a": "", "b": "b"}),
        ("b", {"": "a"}, False, {"b": "b"}),
        ("b", {"": "a"}, True, {"b": ""}),
        ("b a", {"": "a"}, True, {"b": "b", "a": ""}),
        ("b", {"": "a", "b": "b"}, True, {"b": "b"}),
    ],
)
def test_a_suite_keeps_its_names_and_takes_none_that_are_in_use(suites, given, taken, is_alone, suffixes):
    taken = {Names(suffix): suites[key].path for suffix, key in taken.items()}
    allotted = allot([suites[key] for key in given.split()], taken, is_alone=is_alone)
    assert {suite.name: names.suffix for names, suite in allotted.items()} == suffixes


def test_two_projects_whose_suites_share_a_name_get_different_ones(suites):
    allotted = allot(list(suites.values()), {}, is_alone=False)
    assert [names.deployment("nightly") for names in allotted] == [
        "nightly",
        "nightly-b",
        f"nightly-b-{suites['twin'].owner.mark}",
    ]


@pytest.mark.parametrize("url", ["javascript:alert(1)", "https://me:hunter2hunter2@host/", "https://host/a b", "host"])
def test_a_report_address_is_a_plain_one(tmp_path, url):
    with pytest.raises(InputError, match=r"report_url.* must be like https://") as refusal:
        load_suite(write_suite(tmp_path, quick("x", 1), top=f"report_url: '{url}'"))
    assert "hunter2" not in str(refusal.value)
