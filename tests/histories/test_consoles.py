import contextlib
import io
import math

import pytest

from instep import read_history

BAR = "\x1b[1m{}/{}\x1b[0m \x1b[32m" + "━" * 20 + "\x1b[0m\x1b[37m\x1b[0m \x1b[1m0s\x1b[0m 5ms/step"
OLD_BAR = "{}/{} [" + "=" * 30 + "] - 1s 5ms/step"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "out.log").write_bytes(text.encode())
        frame = read_history(tmp_path / "out.log")
        return list(zip(frame["metric"], frame["step"], frame["value"], strict=True))

    return read


@pytest.mark.parametrize(
    ("start", "redrawn"),
    [
        ("12s", False),
        (" - 12s", False),
        ("{}/{} - 1s - 5ms/step", False),
        ("{}/{} - 1s", False),
        (BAR, False),
        (BAR, True),
        (OLD_BAR, True),
    ],
)
def test_keras(read, start, redrawn):
    text = "Loading - rows: 800\n"
    for epoch in (1, 2):
        text += f"Epoch {epoch}/2\n"
        for batch in (1, 4) if redrawn else ():
            text += f"{start.format(batch, 4)} - loss: 9.0000" + "\b" * 40 + "\r"
        text += f"{start.format(4, 4)} - loss: {1 / epoch:.4f} - val_loss: {epoch}.0000e-04\n"
        text += f"\nEpoch {epoch}: val_loss did not improve from 0.1\n"
    text += f"{start.format(4, 4)} - loss: 7.0000\n"
    expected = [("eval/loss", 2, 7), ("loss", 1, 1), ("loss", 2, 0.5), ("val_loss", 1, 1e-4), ("val_loss", 2, 2e-4)]
    assert read(text) == expected


def test_an_epoch_that_breaks_off_keeps_its_nan(read):
    line = "{}/4 [====>.....] - ETA: 0s - loss: {} - acc: 0.5\n".format
    found = read(f"Epoch 1/2\n{line(4, 0.5)}Epoch 2/2\n{line(2, 'nan')}")
    assert str(found) == str([("acc", 1, 0.5), ("loss", 1, 0.5), ("loss", 2, math.nan)])


def test_the_trainer_among_progress_bars(read):
    text = (
        "{'lr': 0.1, 'epoch': 3, 'loss': 'mse'}\n"
        " 50%|██  | 1/2 [00:01<00:01,  1.0it/s]\r   \r{'loss': 0.9, 'grad_norm': None, 'epoch': 0.5}\n"
        "100%|████| 2/2 [00:02<00:00,  1.0it/s]{'loss': '5e-01', 'epoch': '1'}\n"
        "\x1b[A{'eval_loss': nan, 'epoch': 1.0}\n"
    )
    assert str(read(text)) == str([("eval_loss", 1.0, math.nan), ("loss", 0.5, 0.9), ("loss", 1.0, 0.5)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_what_keras_really_prints(read, package):
    keras, np = pytest.importorskip(package), pytest.importorskip("numpy")
    keras.utils.enable_interactive_logging()
    data = np.random.default_rng(0).random((16, 2)), np.ones((16, 1))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for verbose in (1, 2):
        for epochs, batch, validation in ((3, 4, data), (2, 16, None), (2, 4, None), (1, 4, data)):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                history = model.fit(*data, batch, epochs, verbose, validation_data=validation).history
                history["eval/loss"] = [model.evaluate(*data, batch, verbose=verbose)]
            found = read(printed.getvalue())
            expected = [(name, value) for name in sorted(history) for value in history[name]]
            assert [name for name, _, _ in found] == [name for name, _ in expected], printed.getvalue()
            assert [value for _, _, value in found] == pytest.approx([value for _, value in expected], abs=1e-4)
