"""`transformers serve` with attnmux: python -m attnmux.integrations.transformers.serve MODEL --continuous-batching

That command has a closed list of implementations and loads no plugins. Its model's process imports this module again,
as the main one, which registers our name there.
"""

import sys
from typing import Any


def main() -> None:
    from transformers.cli.serving import model_manager
    from transformers.cli.transformers import app

    loader: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)  # split off in transformers 5.25
    validate = loader._validate_args

    def validate_the_rest(self: Any) -> None:
        name = self.attn_implementation
        self.attn_implementation = None if name == "attnmux" else name
        validate(self)
        self.attn_implementation = name

    loader._validate_args = validate_the_rest
    app(["serve", "--attn-implementation", "attnmux", *sys.argv[1:]], prog_name="transformers")


if __name__ == "__main__":
    main()
