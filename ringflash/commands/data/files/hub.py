"""Datasets on the Hugging Face Hub. Their files are downloaded into its cache, and read like any others."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from ringflash.base import textfiles


class Repository(NamedTuple):
    name: str
    commit: str

    @classmethod
    def at(cls, name: str, revision: str | None) -> "Repository":
        with _explaining(f"the data {name!r} is no file or folder, and cannot be found on the Hub"):
            return cls(name, str(huggingface_hub.HfApi().dataset_info(name, revision=revision).sha))

    def names(self) -> list[str]:
        with _explaining(f"the files of {self.name} cannot be listed"):
            api = huggingface_hub.HfApi()
            return sorted(api.list_repo_files(self.name, repo_type="dataset", revision=self.commit))

    def download(self, file: str) -> Path:
        with _explaining(f"{file} of {self.name} cannot be downloaded"):
            found = huggingface_hub.hf_hub_download(
                self.name, file, repo_type="dataset", revision=self.commit
            )
        return Path(found)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and those of its HTTP library share no narrower base.
        raise OSError(
            f"{what} ({textfiles.one_line(error)}). A private or gated dataset needs `hf auth login`. "
            "Without a network, pass a folder that `hf download --repo-type dataset --local-dir` has filled."
        ) from None
