"""`ringflash data`: what `ringflash train` would read and learn, given the same options."""

from dataclasses import dataclass

from ringflash.training import options as training


@dataclass(frozen=True)
class Options(training.Options):
    """All of `train`'s options are taken, so that its command lines and recipes serve as they are."""

    show: int = 2
    """How many documents to print, with their targets marked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.show < 0:
            raise ValueError(f"show is {self.show}, and must be at least 0.")


def main(options: Options) -> None:
    from ringflash.training.preview import preview

    preview(options, options.show)
