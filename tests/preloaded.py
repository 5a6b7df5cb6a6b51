"""What the server that forks the ranks imports on a machine without a GPU. It would take each rank 8 s."""

import gc
import importlib
from contextlib import suppress

gc.set_threshold(100_000)  # By default, a third of an import's time goes to looking for garbage.
for name in (
    "tests.interpreter",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "ringflash.integrations.hf",
    "ringflash.integrations.trl",
    "ringflash.commands.train.run",
    "ringflash.commands.train.engines.zero",
):
    with suppress(ImportError):  # vLLM's environment has only some of these.
        importlib.import_module(name)
gc.freeze()  # A collection would copy every page that the ranks share.
