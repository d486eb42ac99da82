"""Ways into attnmux for models that were not written for it. Import `transformers` or `rewriter` from here."""
