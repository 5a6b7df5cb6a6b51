"""`ringflash train`. The process that starts the ranks imports this too, so the slow imports wait."""

from ringflash.cli import launch
from ringflash.training.options import Options

__all__ = ["Options", "main"]


def main(options: Options) -> None:
    from ringflash.training.run import run

    launch.warn_if_a_last_save_may_be_cut_short()
    run(options)
