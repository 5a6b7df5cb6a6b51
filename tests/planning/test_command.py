"""`ringflash plan`."""

import pytest

from ringflash import cli
from ringflash.planning import command


def test_plan_recommends_a_ring_that_fits_and_draws_it(tmp_path, capsys):
    cli.main(["plan", "--tokens", "524288", "--gpus", "16", "--plot", str(tmp_path / "plan.svg")])
    output = capsys.readouterr().out
    assert "Projected, not measured" in output and "too large" in output
    assert "Recommended: --ring-size 16 " in output and "<svg" in (tmp_path / "plan.svg").read_text()


def test_a_projection_is_the_compute_on_quick_links_and_the_transfers_on_slow_ones():
    def seconds(speed):
        rates = {"forward_tflops": 500, "backward_tflops": 500, "node_speed": speed}
        [choice] = command.choices_for(command.Options(ring_size=8, head_parallel=1, **rates))
        return choice.attention_seconds

    assert seconds(1e9) == pytest.approx(32 * 3.5 * 4 * 128 * 32 * 2**35 / 8 / 500e12, rel=0.001)
    assert seconds(1e-3) == pytest.approx(32 * 4 * 7 * 32768 * 4096 / 1e6, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--gpus 6 --ring-size 4", "No such ring"), ("--tokens 99999999999", "at most 16,777,216")],
)
def test_a_bad_option_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit):
        cli.main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err
