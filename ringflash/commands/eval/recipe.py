"""What `eval` takes from a recipe of `ringflash train`."""

from pathlib import Path
from typing import Any

from ringflash.commands import storage
from ringflash.commands.train import recipe

# The options that say how data is read, and that `train` has under the same names.
FOR_READING = (
    *("exclude", "join", "chat_template", "data_format", "ignore_fields", "skip_bad_records"),
    *("allow_template_drops", "cache", "trust_remote_code"),
)
_AS_THEY_ARE = (*FOR_READING, "tokens", "timeout", "allow_untested")


def evaluated(given: dict[str, Any]) -> dict[str, Any]:
    """The options of `eval`: those that were given as flags, and for the others the recipe's."""
    run, written = recipe.read(given["recipe"])
    found = {name: written[name] for name in _AS_THEY_ARE if name in written}
    before = [run.model] if run.model and not run.model_config else []
    after = [str(Path(run.out))] if run.out and storage.is_run(Path(run.out)) else []
    found["model"] = given.get("model", (*before, *after))
    if found["model"][:1] == (run.model,):  # A trained model has its scaling already.
        found["rope_scaling"] = run.rope_scaling
    if "data" not in given and run.eval_data and "loss" in given.get("tasks", ["loss"]):
        found |= {"data": run.eval_data, "split": run.eval_split}
        found |= {name: written[name][0] for name in ("text_column", "encoding") if written.get(name)}
    return found | given
