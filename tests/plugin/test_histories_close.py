import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from instep import InputError, assert_histories_close, read_history

LOSS = [3.0, 2.0, 1.0]


@pytest.fixture(params=["dict", "records", "keras", "wide frame", "tidy frame", "file"])
def history(request, tmp_path):
    def make(values):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values)))
        return {
            "dict": {"loss": np.array(values, "float32")},
            "records": [{"step": step, "loss": value} for step, value in enumerate(values)],
            "keras": SimpleNamespace(history={"loss": values}),
            "wide frame": pd.DataFrame({"loss": values}),
            "tidy frame": read_history(path)[["metric", "step", "value"]],
            "file": path,
        }[request.param]

    return make


def test_histories_of_every_form_pass_within_the_tolerance_and_fail_beyond_it(history):
    assert_histories_close(history([3.0, 2.001, 1.0]), {"loss": LOSS}, atol=0.002)
    with pytest.raises(AssertionError, match="Step 1"):
        assert_histories_close(history([3.0, 2.001, 1.0]), history(LOSS))
    with pytest.raises(AssertionError, match="NaN"):
        assert_histories_close(history([3.0, math.nan, 1.0]), history([3.0, math.nan, 1.0]))
    with pytest.raises(AssertionError, match="ends at step 1"):
        assert_histories_close(history(LOSS[:2]), history(LOSS))


def test_plain_lists_and_windows():
    assert_histories_close([9, 2, 1], LOSS, from_step=1)
    with pytest.raises(AssertionError):
        assert_histories_close([9, 2, 1], LOSS)


@pytest.mark.parametrize("options", [{"metrics": "los"}, {"metrics": []}, {"from_step": 5}])
def test_comparing_nothing_never_passes(options):
    with pytest.raises(AssertionError):
        assert_histories_close({"loss": LOSS}, {"loss": LOSS}, **options)


@pytest.mark.parametrize(("history", "options"), [([], {}), (None, {}), ("missing.csv", {}), (LOSS, {"rtol": -1})])
def test_misuse_is_no_failed_comparison(history, options):
    with pytest.raises(InputError):
        assert_histories_close(history, history, **options)
