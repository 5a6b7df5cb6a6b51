"""This package turns the names in `--data` into packed sequences of tokens.

`files` finds the files and reads their rows, `records` tells what each row holds, and `tokenizer` makes
documents of it, with `templates` for chats. `reading` drives these, `cache` stores the documents, `packing`
serves them, `overlap` refuses those that recur and `report` describes them. `commands/train/dataset.py` puts
a run's data together.
"""
