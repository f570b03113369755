"""Language models: the step graph, its KV cache, and sampling."""
