"""The `transformers` suite: whole models with random weights. Only `tasks` and `rows` import transformers."""
