import io
import math
import os
import re

from grug.launcher.console import Console


def test_grugs_own_words_are_shown_while_the_workers_output_is_stuck():
    reading, writing = os.pipe()
    errors = io.StringIO()
    with open(writing, "w") as stdout, open(reading, "rb") as reader:
        console = Console(None, stdout, errors)
        for _ in range(100):
            console.output(0, ["x" * 1000] * 100)
        console.say("saved step 5")
        # The reader goes away without having read anything.
        reader.close()
        console.close()
    assert "saved step 5\n" in errors.getvalue()
    assert 5000 < int(re.search(r"dropped ([\d,]+) lines", errors.getvalue())[1].replace(",", "")) < 10_000


def test_two_streams_into_one_file_keep_their_order(tmp_path):
    with open(tmp_path / "log", "a") as stdout, open(tmp_path / "log", "a") as stderr:
        console = Console(None, stdout, stderr)
        for number in range(300):
            console.output(0, [f"{number}\x1b]0;title\x07"])
            console.say(str(number))
        console.close()
    assert (tmp_path / "log").read_text() == "".join(f"[rank 0] {n}]0;title\n{n}\n" for n in range(300))


def test_the_progress_line_stays_short_whatever_the_numbers_are():
    errors = io.StringIO()
    for loss in (1e23, math.nan):
        console = Console(None, io.StringIO(), errors)
        console.step(1, 1.0, {"loss": loss, "tokens": loss, "dropped": loss})
        console.close()
    assert errors.getvalue().splitlines() == [
        "step 1  loss 1e+23  1e+23 tokens/s  dropped 1e+23",
        "step 1  loss not finite  not finite tokens/s  dropped not finite",
    ]


def test_a_validation_is_shown_at_once_and_mfu_stays_on_the_progress_line():
    errors = io.StringIO()
    console = Console(3, io.StringIO(), errors)
    for step, metrics in enumerate([{"mfu": 0.4}, {"eval_loss": 2.0, "eval_bits_per_byte": 0.9}, {}], 1):
        console.step(step, 1.0, metrics)
    console.close()
    assert "validation at step 2: loss 2.000, 0.900 bits per byte\n" in errors.getvalue()
    assert "step 3/3  1 s/step  MFU 40.0%" in errors.getvalue()
