"""`ringflash train`. The launcher imports this too, so the frameworks are imported only to run."""

from ringflash.training.options import Options

__all__ = ["Options", "main"]


def main(options: Options) -> None:
    from ringflash.training.run import run

    run(options)
