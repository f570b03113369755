"""An HTTP server for a language model, which speaks OpenAI's protocol."""
