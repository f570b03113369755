"""The engine that runs requests on a compiled language model, in continuous batches."""
