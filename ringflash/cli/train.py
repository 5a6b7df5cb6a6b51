"""`ringflash train`. The process that starts the ranks imports this too, so the slow imports wait."""

from ringflash.training.options import Options

__all__ = ["Options", "main"]


def main(options: Options) -> None:
    from ringflash.training.run import run

    run(options)
